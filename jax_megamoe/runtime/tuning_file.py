"""The tunings that `autotune` chose, in a JSON file: `{version: {device: {call: fields}}}`."""

import contextlib
import contextvars
import dataclasses
import fcntl
import json
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from jax_megamoe.runtime import choice
from jax_megamoe.runtime.tuning import DEFAULT, Tuning
from jax_megamoe.version import __version__

if TYPE_CHECKING:
    from jax_megamoe.runtime.kernel_call import KernelCall

Chooser = Callable[["KernelCall"], Tuning]

_in_place_of_the_file: contextvars.ContextVar[Chooser | None] = contextvars.ContextVar(
    "chooser", default=None
)


def path() -> pathlib.Path:
    caches = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jax_megamoe")
    folder = os.path.expanduser(os.environ.get("MEGAMOE_CACHE") or caches)
    return pathlib.Path(folder, "tuning.json")


def for_call(call: "KernelCall") -> Tuning:
    if chooser := _in_place_of_the_file.get():
        return chooser(call)
    device, key = _device_of(call), call.describe()
    found = {version: devices.get(device, {}).get(key) for version, devices in _read().items()}
    if (fields := found.get(__version__)) is None:
        if any(found.values()):
            _warn("its choice for this call is from another version of jax_megamoe")
        return DEFAULT
    with contextlib.suppress(TypeError, ValueError):  # An unknown field, or a bad value.
        if call.takes(tuning := Tuning(**fields)):
            return tuning
    _warn(f"the {call.op} kernel does not take its choice, {fields}")
    return DEFAULT


@contextlib.contextmanager
def chosen_by(chooser: Chooser) -> Iterator[None]:
    """For the calls that are lowered inside the block."""
    token = _in_place_of_the_file.set(chooser)
    try:
        yield
    finally:
        _in_place_of_the_file.reset(token)


def changed_fields(tuning: Tuning) -> dict[str, Any]:
    return dict(sorted(dataclasses.asdict(tuning).items() - dataclasses.asdict(DEFAULT).items()))


def prepare() -> None:
    """Raises `OSError` if nothing could be stored."""
    path().parent.mkdir(parents=True, exist_ok=True)
    path().with_suffix(".lock").touch()


def store(call: "KernelCall", tuning: Tuning) -> None:
    """Writers take turns, and a reader sees the whole file or the one before."""
    file = path()
    prepare()
    with file.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        versions = _read()
        calls = versions.setdefault(__version__, {}).setdefault(_device_of(call), {})
        calls[call.describe()] = changed_fields(tuning)
        draft = file.with_suffix(".draft")
        draft.write_text(json.dumps(versions, indent=1), "utf-8")
        draft.replace(file)


def _device_of(call: "KernelCall") -> str:
    if call.implementation != "cuda":
        return call.implementation
    return next((device.device_kind for device in choice.cuda_devices()), "no GPU")


def _read() -> dict[str, Any]:
    try:
        versions = json.loads(path().read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        _warn(f"it cannot be read: {error}")
        return {}
    if _is_nested(versions, depth=4):
        return versions
    _warn("it does not hold what autotune writes")
    return {}


def _is_nested(value: Any, depth: int) -> bool:
    if depth == 0:
        return True
    return isinstance(value, dict) and all(_is_nested(inner, depth - 1) for inner in value.values())


def _warn(reason: str) -> None:
    message = f"{path()} is ignored, as {reason}. Run mm.autotune again, or delete the file."
    choice.warn_once(message, message)
