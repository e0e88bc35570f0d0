"""Sorts the slots into groups, by their experts or by the ranks that they go to."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_megamoe.quant.qtypes import widened
from jax_megamoe.ragged.gather import take
from jax_megamoe.runtime import bits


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
        sorted_keys, order = _sorted(keys, in_turn, num_experts)
        rows = jnp.zeros_like(order).at[order].set(in_turn, unique_indices=True)
        self.group_sizes = jnp.zeros(num_experts, jnp.int32).at[keys].add(1, mode="drop")
        self.expert_of_row = jnp.minimum(sorted_keys[:capacity], num_experts - 1)
        self._slot_of_row, self._used = order[:capacity], used
        self.token_of_row = self._slot_of_row // used.shape[1]
        self._row_of_slot = jnp.where(used, rows.reshape(used.shape), 0)

    @property
    def num_used(self) -> jax.Array:
        return self.group_sizes.sum(dtype=jnp.int32)

    @property
    def group_starts(self) -> jax.Array:
        return self.group_sizes.cumsum(dtype=jnp.int32) - self.group_sizes

    @property
    def row_of_slot(self) -> jax.Array:
        """`[T, K]`, and -1 where a slot is not used."""
        return jnp.where(self._used, self._row_of_slot, -1)

    def place_in_group(self, ids: jax.Array) -> jax.Array:
        """For each used slot, how many come before it in its group. `ids` must be in bounds."""
        return self._row_of_slot - take(self.group_starts, ids)

    def rows_of_slots(self, values: jax.Array) -> jax.Array:
        """`[T, K]` to `[capacity]`."""
        return take(values.ravel(), self._slot_of_row)

    def slots_of_rows(self, values: jax.Array) -> jax.Array:
        """`[capacity]` to `[T, K]`."""
        return jnp.where(self._used, take(values, self._row_of_slot), 0)

    def sum_by_token(self, rows: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        """`[capacity, width]` to `[T, width]`."""
        return sum_of_rows(rows, self._row_of_slot, self._used, weights)


def _sorted(keys: jax.Array, places: jax.Array, largest_key: int) -> tuple[jax.Array, ...]:
    """Stably. XLA sorts one array of integers several times as fast as a pair."""
    shift = len(places).bit_length()
    if largest_key.bit_length() + shift > 31:
        return tuple(lax.sort((keys, places), num_keys=1, is_stable=True))
    both = lax.sort(keys.astype(jnp.int32) << shift | places, is_stable=False)
    return both >> shift, both & ((1 << shift) - 1)


def sum_of_rows(
    rows: jax.Array, row_of_slot: jax.Array, used: jax.Array, weights: jax.Array | None = None
) -> jax.Array:
    """For each token, the rows of its used slots, added in float32 and in the slots' order."""

    def term(k: int) -> jax.Array:
        row = widened(bits.picked(rows, lambda leaf: take(leaf, row_of_slot[:, k])))
        row = row if weights is None else weights[:, k, None] * row
        return jnp.where(used[:, k, None], row, 0)

    return sum(map(term, range(1, used.shape[1])), term(0))
