"""Takes a rank's slots in chunks, whose size follows the rows that it should get."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_megamoe.moe.experts import Experts
from jax_megamoe.moe.operands import Operands, routed_to_all
from jax_megamoe.moe.slots import Slots
from jax_megamoe.moe.turns import Sums, in_turns


@dataclasses.dataclass(frozen=True)
class Chunks:
    """Runs of whole tokens, each as long as `capacity` rows allow.

    A token lies in one chunk, so its bits are the same however the others are routed.
    """

    ids: jax.Array
    num_experts: int
    capacity: int
    may_overflow: bool

    def after(self, done: Any) -> Slots:
        """The chunk that follows that many slots."""
        used = self._is_ours
        if self.may_overflow:
            used &= ((self._so_far > done) & (self._so_far - done <= self.capacity))[:, None]
        return Slots(self.ids, used, self.num_experts, self.capacity)

    def sum(self, run: Callable[[Slots, bool], Sums]) -> Sums:
        """Of `run(slots, is_first)`."""

        def take_turn(done: Any, is_first: bool) -> tuple[jax.Array, Sums]:
            slots = self.after(done)
            return done + slots.num_used, run(slots, is_first)

        return in_turns(take_turn, self._so_far[-1]) if self.may_overflow else take_turn(0, True)[1]

    @functools.cached_property
    def _is_ours(self) -> jax.Array:
        return (self.ids >= 0) & (self.ids < self.num_experts)

    @functools.cached_property
    def _so_far(self) -> jax.Array:
        return self._is_ours.sum(axis=1, dtype=jnp.int32).cumsum(dtype=jnp.int32)


def capacities(slots: tuple[int, ...], spread: int, shared: Experts | None) -> list[int]:
    """Rows enough unless the routing is far from even: for routed experts, and any shared ones."""
    num_tokens, top_k = slots
    fair_share = num_tokens * top_k / spread
    routed = min(num_tokens * top_k, max(int(1.25 * fair_share + 4 * fair_share**0.5), top_k))
    return [routed, -(-num_tokens // spread) * shared.num_experts] if shared else [routed]


def chunks_of(operands: Operands, spread: int) -> list[Chunks]:
    """Of the routed experts' slots, and of the shared ones' if there are any."""
    tokens, shared = operands.tokens, operands.shared
    rows = capacities(tokens.ids.shape, spread, shared)
    found = [Chunks(tokens.ids, operands.experts.num_experts, rows[0], rows[0] < tokens.ids.size)]
    if shared is not None:
        ids = routed_to_all(tokens, shared).ids
        found.append(Chunks(ids, shared.num_experts, rows[1], may_overflow=False))
    return found
