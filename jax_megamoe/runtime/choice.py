"""Chooses the implementation of a call: each is tried in turn, and the first that takes it runs."""

import warnings
from collections.abc import Callable, Collection, Hashable
from typing import TypeVar

import jax

from jax_megamoe.runtime import account, native
from jax_megamoe.runtime.backends import BACKENDS, NATIVE

IMPLEMENTATIONS = tuple(BACKENDS)
Result = TypeVar("Result")

_warned_of: set[Hashable] = set()


class Refused(NotImplementedError):
    """An implementation does not take a call. `reason` says why, and calls it "it"."""

    def __init__(self, reason: str, implementation: str | None = None) -> None:
        super().__init__(reason, implementation)
        self.reason, self.implementation = reason, implementation

    def __str__(self) -> str:
        named = f'implementation="{self.implementation}" cannot run: '
        return named + self.reason if self.implementation else self.reason


def check_name(implementation: str | None) -> None:
    if implementation is not None and implementation not in IMPLEMENTATIONS:
        raise ValueError(
            f"implementation must be None or one of {IMPLEMENTATIONS}, got {implementation!r}"
        )


def first_that_takes(
    attempt: Callable[[str], Result],
    requested: str | None,
    platform: str,
    *,
    among: Collection[str] = IMPLEMENTATIONS,
    may_fall_back: bool = False,
    path: str = "",
    warn_as: str | None = None,
) -> Result:
    """`attempt(implementation)`, for the first that runs here and does not raise `Refused`.

    Args:
        requested: The only one to try. `None` tries all the defaults, the fastest first.
        among: Those that the op has at all.
        may_fall_back: Whether those in jnp follow a requested one.
        path: What is being attempted, if the op has several paths.
        warn_as: The op's name, if the user should be told that it fell to the reference.
    """
    require_here(requested, platform)
    names = [name for name, backend in BACKENDS.items() if backend.by_default]
    if requested is not None:
        names = [requested, *(name for name in names if may_fall_back and name not in NATIVE)]
    reasons: list[str] = []
    for name in filter(among.__contains__, names):
        try:
            if name in NATIVE and (reason := why_not_here(name, platform)):
                raise Refused(reason)
            result = attempt(name)
        except Refused as refused:
            account.note("declined", f'"{name}"{path and ", " + path}: {refused.reason}')
            if NATIVE.get(name, platform) == platform:
                reasons.append(refused.reason)
            continue
        account.note("runs on", f'"{name}"')
        if name == "reference" and reasons and warn_as:
            message = f"{warn_as} falls back to its slow reference on {platform}: {reasons[0]}"
            warn_once((warn_as, platform), message)
        return result
    raise Refused(reasons[0] if reasons else f"there is no kernel for {platform}", requested)


def require_here(requested: str | None, platform: str) -> None:
    if requested in NATIVE and (reason := why_not_here(requested, platform)):
        raise Refused(reason, requested)


def why_not_here(implementation: str, platform: str) -> str | None:
    """Why this machine cannot run a native implementation on `platform`, or `None` if it can."""
    if platform != NATIVE[implementation]:
        return f"it runs on {NATIVE[implementation]} devices, and this call is on {platform}"
    reason = native.why_unavailable(implementation)
    return reason or (_why_not_these_gpus() if implementation == "cuda" else None)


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


def _why_not_these_gpus() -> str | None:
    # With no GPU at all, the call is being lowered ahead of time for another machine.
    module = native.load("cuda")
    for device in cuda_devices():
        if device.compute_capability != "9.0":
            return (
                "it needs a Hopper GPU (compute capability 9.0), and "
                f"{device.device_kind} has {device.compute_capability}"
            )
        built, driver = module.runtime_version // 1000, module.driver_version() // 1000
        if driver < built:
            return (
                f"it was built with CUDA {built}, and the driver supports only CUDA {driver}: "
                f"build it again with CUDACXX set to an nvcc {driver}, 12.8 at the least"
            )
    return None


def warn_once(topic: Hashable, message: str) -> None:
    if topic not in _warned_of:
        _warned_of.add(topic)
        warnings.warn(message, stacklevel=2)
