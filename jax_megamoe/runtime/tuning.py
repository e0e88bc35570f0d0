"""Overrides of the SM90 kernels' launch plans. `autotune` measures them, and `tuned` sets them."""

import contextlib
import dataclasses
import numbers
from collections.abc import Iterator
from typing import Any

import jax

__all__ = ["Tuning", "tuned"]

_ROUTINGS = ("auto", "unsorted", "sorted", "sorted_together")
_RANGES = {"band": (0, 31), "lead": (-1, 31), "scratch_budget": (0, 63), "window": (0, 31)}
"""The least value of each number, and the bits that it has."""


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Choices that change a kernel's speed and memory, never its result.

    Attributes:
        variant: A variant's name, which then runs or raises; "auto" chooses by shape.
        band: How many row tiles take turns on one tile of weights. 0 chooses by shape.
        lead: How many bands gate-and-up runs ahead of down. -1 chooses by shape.
        scratch_budget: Bytes of scratch above which the MoE takes its tokens in chunks.
        window: How many bands of rows are fetched ahead of the finished ones. 0 chooses by shape.
        routing: How the kernel groups slots by expert. "unsorted" suits a few tokens, "sorted" has
            each block of threads sort them all, and "sorted_together" shares that work out.
            "auto" chooses by shape.
    """

    variant: str = "auto"
    band: int = 0
    lead: int = -1
    scratch_budget: int = 3 << 30
    window: int = 0
    routing: str = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.variant, str):
            raise ValueError(f"variant must be a variant's name; got {self.variant!r}")
        if self.routing not in _ROUTINGS:
            raise ValueError(f"routing must be one of {_ROUTINGS}; got {self.routing!r}")
        for name, (least, bits) in _RANGES.items():
            value = getattr(self, name)
            if not isinstance(value, numbers.Integral) or not least <= int(value) < 2**bits:
                raise ValueError(
                    f"{name} must be an int from {least} to 2^{bits} - 1; got {value!r}"
                )


DEFAULT = Tuning()
_current = jax.make_user_context(DEFAULT)


def changed_fields(tuning: Tuning) -> dict[str, Any]:
    return dict(sorted(vars(tuning).items() - vars(DEFAULT).items()))


def current() -> Tuning:
    return _current.value


@contextlib.contextmanager
def tuned(**overrides: Any) -> Iterator[None]:
    """Applies to the calls inside the `with` block. What `jit` compiled before is traced anew."""
    with _current(dataclasses.replace(current(), **overrides)):
        yield
