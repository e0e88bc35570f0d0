"""What the lowering of each call decides, written down while `explain` asks for it."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax

from jax_megamoe.quant import Format, QArray


@dataclasses.dataclass
class Account:
    """Of one call, and of the calls that it is made of."""

    title: str
    facts: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    inner: list["Account"] = dataclasses.field(default_factory=list)


_current: contextvars.ContextVar[Account | None] = contextvars.ContextVar("account", default=None)


@contextlib.contextmanager
def opened(title: str) -> Iterator[Account]:
    """The notes made inside the block go here, and this goes into the account that is open."""
    account, outer = Account(title), _current.get()
    if outer and outer.title == title:  # A call may lower to a plainer form of itself.
        account = outer
    elif outer and title:
        outer.inner.append(account)
    token = _current.set(account)
    try:
        yield account
    finally:
        _current.reset(token)


def note(topic: str, text: str) -> None:
    if account := _current.get():
        account.facts.append((topic, text))


def note_exchange(how: str, received: float) -> None:
    note("exchange", f"{how}, in which a rank receives about {in_bytes(received)}")


def spelled(array: Any) -> str:
    """Such as `bfloat16[8, 64]` or `nvfp4[4, 128, 64]`."""
    kind = Format.of(array).name if isinstance(array, QArray) else array.dtype.name
    return f"{kind}{list(array.shape)}"


def count_bytes(tree: Any) -> float:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(leaf.shape) * jax.dtypes.itemsize_bits(leaf.dtype) for leaf in leaves) / 8


def in_bytes(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"
