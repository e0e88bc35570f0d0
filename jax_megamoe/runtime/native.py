"""Loads the native modules on first use and registers their handlers with XLA."""

import functools
import importlib
import pathlib
import re
import threading
from types import ModuleType

import jax

from jax_megamoe.runtime.backends import NATIVE

_XLA_PLATFORMS = {"cuda": "CUDA", "cpu": "cpu"}
_loading = threading.Lock()


def load(implementation: str) -> ModuleType:
    """The module behind `implementation`. Raises `NotImplementedError` if it cannot be used."""
    if reason := why_unavailable(implementation):
        raise NotImplementedError(f'implementation="{implementation}" cannot run: {reason}')
    return importlib.import_module(f"jax_megamoe._{implementation}")


def why_unavailable(implementation: str) -> str | None:
    """Why the module behind `implementation` cannot be used, or `None` if it can."""
    with _loading:
        return _register(implementation)


def target(implementation: str, op: str) -> str:
    """The name under which XLA knows a handler."""
    return f"jax_megamoe_{op}_{implementation}"


@functools.cache
def _register(implementation: str) -> str | None:
    try:
        module = importlib.import_module(f"jax_megamoe._{implementation}")
    except ModuleNotFoundError as error:
        if implementation == "cpu":  # Every build has this one.
            return (
                f"{pathlib.Path(__file__).parents[1]} is source that was not built. If you have "
                "installed the package, start Python outside its checkout"
            )
        return f"this build lacks its native module ({error}), as builds with MEGAMOE_CUDA=OFF do"
    except ImportError as error:
        return f"its native module does not load: {error}"

    # Registering a handler that is newer than jaxlib would stop the whole backend from starting.
    built, running = module.ffi_version, _running_ffi_version()
    if built[0] != running[0] or built[1] > running[1]:
        return (
            f"it was built for XLA's FFI {built[0]}.{built[1]} but jaxlib has "
            f"{running[0]}.{running[1]}; reinstall jax_megamoe, or upgrade jax"
        )

    platform = _XLA_PLATFORMS[NATIVE[implementation]]
    if module.types:
        jax.devices()  # A backend that starts later would take the handlers ahead of their types.
    for name, registration in module.types.items():
        jax.ffi.register_ffi_type(target(implementation, name), registration, platform=platform)
    for op, handler in module.handlers.items():
        jax.ffi.register_ffi_target(target(implementation, op), handler, platform=platform)
    return None


def _running_ffi_version() -> tuple[int, ...]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
