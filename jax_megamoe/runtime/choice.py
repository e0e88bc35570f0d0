"""Chooses the implementation of a call, once its platform is known."""

import functools
import warnings
from collections.abc import Callable

import jax

from jax_megamoe.runtime import native
from jax_megamoe.runtime.backends import BACKENDS, NATIVE, Backend

IMPLEMENTATIONS = tuple(BACKENDS)

Refusal = Callable[[str], str | None]
"""Given a native implementation, says why it does not support a call, or `None` if it does."""


def check_name(implementation: str | None) -> None:
    if implementation is not None and implementation not in IMPLEMENTATIONS:
        raise ValueError(
            f"implementation must be None or one of {IMPLEMENTATIONS}, got {implementation!r}"
        )


def check_supported(implementation: str | None, refusal: Refusal) -> None:
    """Raises at trace time if a named implementation could not run this call on any machine."""
    if implementation in NATIVE:
        _raise_if(implementation, refusal(implementation))


def choose(op: str, requested: str | None, platform: str, refusal: Refusal) -> str:
    """The implementation that runs `op` on `platform`: `requested`, or the fastest that can."""
    if requested is not None:
        if requested in NATIVE:
            _raise_if(requested, why_not_here(requested, platform) or refusal(requested))
        return requested
    for name, backend in BACKENDS.items():
        if backend.platform != platform or not backend.by_default:
            continue
        if (reason := why_not_here(name, platform) or refusal(name)) is None:
            return name
        if platform != "cpu":
            _warn_once(f"{op} falls back to its slow reference on this GPU: {reason}")
    return "reference"


def why_not_here(implementation: str, platform: str) -> str | None:
    """Why this machine cannot run a native implementation on `platform`, or `None` if it can."""
    backend = BACKENDS[implementation]
    if platform != backend.platform:
        return f"it runs on {backend.platform} devices, and this call is on {platform}"
    reason = native.why_unavailable(implementation)
    return reason or (_why_not_these_gpus(backend) if backend.compute_capability else None)


def default_platform() -> str:
    """The platform of JAX's default device, named as at lowering."""
    return "cuda" if jax.default_backend() == "gpu" and cuda_devices() else jax.default_backend()


def cuda_devices() -> list[jax.Device]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def _why_not_these_gpus(backend: Backend) -> str | None:
    # With no GPU at all, the call is being lowered ahead of time for another machine.
    module = native.load(backend.name)
    for device in cuda_devices():
        if device.compute_capability != backend.compute_capability:
            return (
                f"it needs a Hopper GPU (compute capability {backend.compute_capability}), and "
                f"{device.device_kind} has {device.compute_capability}"
            )
        built, driver = module.runtime_version // 1000, module.driver_version() // 1000
        if driver < built:
            return f"it was built with CUDA {built}, and the driver supports only CUDA {driver}"
    return None


def _raise_if(implementation: str, reason: str | None) -> None:
    if reason:
        raise NotImplementedError(f'implementation="{implementation}" cannot run: {reason}')


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
