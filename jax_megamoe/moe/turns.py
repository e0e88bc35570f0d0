"""Work that may not fit its buffers at once, and is then done in turns whose results add up."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_megamoe.moe.operands import Operands, Options, Tokens


class Work(NamedTuple):
    """One pass of the layer, on the tokens that a rank has at some point."""

    operands: Operands
    options: Options
    dy: Any = None  # [T, H], in the backward pass

    def on(self, tokens: Tokens, dy: jax.Array | None) -> "Work":
        return Work(self.operands._replace(tokens=tokens), self.options, dy)

    def later(self) -> "Work":
        """For a turn after the first. Only the first has its gate and up kept."""
        options = dataclasses.replace(self.options, gives_kept=False)
        return Work(self.operands._replace(kept=None), options, self.dy)


class Sums(NamedTuple):
    """What a pass makes of its work. Each is a pytree."""

    by_token: Any = None  # A row for each token, which goes back to that token's home.
    by_rank: Any = None  # The gradients of this rank's weights.
    kept: Any = None  # Of the first turn alone.


Step = Callable[[Work], Sums]


def in_turns(take_turn: Callable[[Any, bool], tuple[Any, Sums]], end: jax.Array) -> Sums:
    """The sum of turns. `take_turn(start, is_first)` also gives where the next one starts."""
    # The first turn stands apart, since it is usually the only one and then nothing is added.
    start, first = take_turn(0, True)
    if not jax.tree.leaves(totals := first._replace(kept=None)):
        return first

    def add_next(state: tuple[Any, Sums]) -> tuple[Any, Sums]:
        start, more = take_turn(state[0], False)
        return start, jax.tree.map(jnp.add, state[1], more._replace(kept=None))

    _, totals = lax.while_loop(lambda state: state[0] < end, add_next, (start, totals))
    return totals._replace(kept=first.kept)
