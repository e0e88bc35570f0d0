"""Sorts the slots by expert, in chunks whose size follows the rows that this rank should get."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_megamoe.quant.qtypes import widened
from jax_megamoe.ragged.gather import take
from jax_megamoe.runtime import bits

Tree = TypeVar("Tree")


class Slots:
    """The slots that `used` marks, as `capacity` rows. An expert's keep their tokens' order.

    Attributes:
        group_sizes: `[E]`.
        expert_of_row: `[capacity]`. Past the last group, any expert.
        token_of_row: Likewise.
    """

    def __init__(self, ids: jax.Array, used: jax.Array, num_experts: int, capacity: int) -> None:
        keys = jnp.where(used, ids, num_experts).ravel()
        in_turn = jnp.arange(keys.size, dtype=jnp.int32)
        sorted_keys, order = lax.sort((keys, in_turn), num_keys=1, is_stable=True)
        rows = jnp.zeros_like(order).at[order].set(in_turn, unique_indices=True)
        self.group_sizes = jnp.zeros(num_experts, jnp.int32).at[keys].add(1, mode="drop")
        self.expert_of_row = jnp.minimum(sorted_keys[:capacity], num_experts - 1)
        self._slot_of_row, self._used = order[:capacity], used
        self.token_of_row = self._slot_of_row // used.shape[1]
        self._row_of_slot = jnp.where(used, rows.reshape(used.shape), 0)

    @property
    def group_starts(self) -> jax.Array:
        return self.group_sizes.cumsum(dtype=jnp.int32) - self.group_sizes

    def place_in_group(self, ids: jax.Array) -> jax.Array:
        """For each used slot, how many come before it in its group. `ids` must be in bounds."""
        return self._row_of_slot - take(self.group_starts, ids)

    def rows_of_slots(self, values: jax.Array) -> jax.Array:
        """`[T, K]` to `[capacity]`."""
        return take(values.ravel(), self._slot_of_row)

    def padded_with_zeros(self, rows: jax.Array) -> jax.Array:
        """Past the last group."""
        return jnp.where(self.rows_of_slots(self._used)[:, None], rows, 0)

    def padded_with_first(self, rows: jax.Array) -> jax.Array:
        """For a function that is summed over rows, and may have no finite slope on padding."""
        return jnp.where(self.rows_of_slots(self._used)[:, None], rows, rows[:1])

    def slots_of_rows(self, values: jax.Array) -> jax.Array:
        """`[capacity]` to `[T, K]`."""
        return jnp.where(self._used, take(values, self._row_of_slot), 0)

    def sum_by_token(self, rows: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        """`[capacity, width]` to `[T, width]`, in float32 and in the order of the slots."""

        def term(k: int) -> jax.Array:
            row = widened(bits.picked(rows, lambda leaf: take(leaf, self._row_of_slot[:, k])))
            row = row if weights is None else weights[:, k, None] * row
            return jnp.where(self._used[:, k, None], row, 0)

        return sum(map(term, range(1, self._used.shape[1])), term(0))


def usual_capacity(ids: jax.Array, spread: int) -> int:
    """Rows enough for one of `spread` ranks, unless the routing is far from even."""
    fair_share = ids.size / spread
    return min(ids.size, max(int(1.25 * fair_share + 4 * fair_share**0.5), ids.shape[1]))


def sum_over_chunks(
    run: Callable[[Slots], Tree],
    ids: jax.Array,
    num_experts: int,
    capacity: int,
    may_overflow: bool,
) -> Tree:
    """The sum of `run` over chunks of whole tokens, each as long as `capacity` rows allow.

    A token lies in one chunk, so its bits are the same however the others are routed.
    """
    valid = (ids >= 0) & (ids < num_experts)
    if not may_overflow:
        return run(Slots(ids, valid, num_experts, capacity))
    slots_so_far = valid.sum(axis=1, dtype=jnp.int32).cumsum(dtype=jnp.int32)

    def run_after(done: Any) -> tuple[jax.Array, Tree]:
        inside = (slots_so_far > done) & (slots_so_far - done <= capacity)
        slots = Slots(ids, valid & inside[:, None], num_experts, capacity)
        return done + slots.group_sizes.sum(dtype=jnp.int32), run(slots)

    def add_next(state: tuple[jax.Array, Tree]) -> tuple[jax.Array, Tree]:
        done, more = run_after(state[0])
        return done, jax.tree.map(jnp.add, state[1], more)

    # The first chunk stands apart, since it is usually the only one and then nothing is added.
    return lax.while_loop(lambda state: state[0] < slots_so_far[-1], add_next, run_after(0))[1]
