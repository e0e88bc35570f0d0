"""Overrides of the SM90 kernels' launch plans. `autotune` measures them, and `tuned` sets them."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

__all__ = ["Tuning", "tuned"]


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Choices that change a kernel's speed and memory, never its result.

    Attributes:
        variant: A config's name, which then runs or raises; "auto" chooses by shape.
        band: How many row tiles take turns on one tile of weights. 0 chooses by shape.
        lead: How many bands gate-and-up runs ahead of down. -1 chooses by shape.
        scratch_budget: Bytes of scratch above which the MoE takes its tokens in chunks.
        window: How many bands of rows are fetched ahead of the finished ones. 0 chooses by shape.
        routing: "unsorted", "sorted" or "sorted_together", as in ffi/gpu/moe/routing.h; or "auto".
    """

    variant: str = "auto"
    band: int = 0
    lead: int = -1
    scratch_budget: int = 3 << 30
    window: int = 0
    routing: str = "auto"


DEFAULT = Tuning()
_current = contextvars.ContextVar("tuning", default=DEFAULT)


def current() -> Tuning:
    return _current.get()


@contextlib.contextmanager
def tuned(**overrides: Any) -> Iterator[None]:
    """Applies to the calls traced inside the block; what `jit` traced before stays as it was."""
    token = _current.set(dataclasses.replace(current(), **overrides))
    try:
        yield
    finally:
        _current.reset(token)
