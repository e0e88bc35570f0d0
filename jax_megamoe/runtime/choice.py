"""Chooses the implementation of a call, once its platform is known."""

import warnings
from collections.abc import Callable, Hashable
from typing import NoReturn

import jax

from jax_megamoe.runtime import native
from jax_megamoe.runtime.backends import BACKENDS, NATIVE, Backend

IMPLEMENTATIONS = tuple(BACKENDS)

Refusal = Callable[[str], str | None]
"""Given a native implementation, says why it does not support a call, or `None` if it does."""

_warned_of: set[Hashable] = set()


class CannotRun(NotImplementedError):
    """A named implementation does not take a call, or does not run on this machine."""

    def __init__(self, implementation: str, reason: str) -> None:
        super().__init__(implementation, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f'implementation="{self.args[0]}" cannot run: {self.reason}'


def check_name(implementation: str | None) -> None:
    if implementation is not None and implementation not in IMPLEMENTATIONS:
        raise ValueError(
            f"implementation must be None or one of {IMPLEMENTATIONS}, got {implementation!r}"
        )


def check_supported(implementation: str | None, refusal: Refusal) -> None:
    """Raises at trace time if a named implementation could not run this call on any machine."""
    if implementation in NATIVE and (reason := refusal(implementation)):
        refuse(implementation, reason)


def choose(op: str, requested: str | None, platform: str, refusal: Refusal) -> str:
    """The native implementation that runs `op` on `platform`, or else "reference"."""
    chosen, reason = find_kernel(requested, platform, refusal)
    if reason and requested:
        refuse(requested, reason)
    if reason and platform == "cuda":
        warn_of_slow_path(op, platform, reason)
    return chosen or "reference"


def find_kernel(
    requested: str | None, platform: str, refusal: Refusal
) -> tuple[str | None, str | None]:
    """The native implementation that takes a call, or else why the candidate does not.

    Neither, if `requested` is not a native one. Raises if this machine cannot run it at all.
    """
    if requested is not None:
        if requested not in NATIVE:
            return None, None
        if reason := why_not_here(requested, platform):
            refuse(requested, reason)
        reason = refusal(requested)
        return (None if reason else requested), reason
    for name, backend in BACKENDS.items():
        if backend.platform == platform and backend.by_default:
            reason = why_not_here(name, platform) or refusal(name)
            return (None if reason else name), reason
    return None, f"there is no kernel for {platform}"


def why_not_here(implementation: str, platform: str) -> str | None:
    """Why this machine cannot run a native implementation on `platform`, or `None` if it can."""
    backend = BACKENDS[implementation]
    if platform != backend.platform:
        return f"it runs on {backend.platform} devices, and this call is on {platform}"
    reason = native.why_unavailable(implementation)
    return reason or (_why_not_these_gpus(backend) if backend.compute_capability else None)


def default_platform() -> str:
    """The platform of JAX's default device, named as at lowering."""
    if jax.default_backend() == "gpu":
        return "cuda" if cuda_devices() else "rocm"
    return jax.default_backend()


def cuda_devices() -> list[jax.Device]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def count_sms() -> int:
    """Of this machine's GPUs, or of an H100."""
    return next((device.core_count for device in cuda_devices()), 132)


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
            return (
                f"it was built with CUDA {built}, and the driver supports only CUDA {driver}: "
                f"build it again with CUDACXX set to an nvcc {driver}, 12.8 at the least"
            )
    return None


def refuse(implementation: str, reason: str) -> NoReturn:
    raise CannotRun(implementation, reason)


def warn_of_slow_path(op: str, platform: str, reason: str) -> None:
    warn_once((op, platform), f"{op} falls back to its slow reference on {platform}: {reason}")


def warn_once(topic: Hashable, message: str) -> None:
    if topic not in _warned_of:
        _warned_of.add(topic)
        warnings.warn(message, stacklevel=2)
