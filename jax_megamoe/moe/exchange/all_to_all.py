"""The hop that sends a token once to each rank that needs it, in rounds of a fixed size."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_megamoe.moe.slots import Slots, sum_of_rows
from jax_megamoe.moe.turns import Step, Sums, Work, in_turns
from jax_megamoe.ragged.gather import take
from jax_megamoe.runtime import bits
from jax_megamoe.runtime.axes import Axes, count_ranks


@dataclasses.dataclass(frozen=True)
class AllToAll:
    """Each rank has a queue of tokens for every rank along `axes`. A round sends part of each.

    Attributes:
        rows: How many tokens of each queue a round sends.
        settled: The axes along which the tokens have reached their experts already.
    """

    axes: Axes
    rows: int
    settled: Axes

    def __str__(self) -> str:
        return f"all_to_all over {self.axes}, in rounds of {self.rows} tokens for each rank"

    def around(self, step: Step, work: Work) -> Sums:
        ranks, is_sent = self._destinations(work)
        queues = Slots(ranks, is_sent, count_ranks(self.axes), ranks.size)
        place = queues.place_in_group(ranks)

        def one_round(start: Any, is_first: bool) -> tuple[Any, Sums]:
            sums = step(self._sent(work if is_first else work.later(), queues, start))
            in_round = is_sent & (place >= start) & (place - start < self.rows)
            row_of_slot = jnp.where(in_round, ranks * self.rows + place - start, 0)

            def at_home(partial_sums: jax.Array) -> jax.Array:
                returned = bits.picked(partial_sums, self._swap)
                return sum_of_rows(returned, row_of_slot, in_round).astype(returned.dtype)

            return start + self.rows, sums._replace(by_token=jax.tree.map(at_home, sums.by_token))

        if self.rows >= len(ranks):
            return one_round(0, True)[1]
        # Every hop of a round must find its peers, so all ranks take the same number of rounds.
        return in_turns(one_round, lax.pmax(queues.group_sizes.max(), work.options.token_axes))

    def _destinations(self, work: Work) -> tuple[jax.Array, jax.Array]:
        """For each slot, its rank along `axes`, and whether it takes its token there."""
        ids, all_axes = work.operands.tokens.ids, work.options.axes
        owner = ids // work.operands.experts.num_experts
        is_ours = (owner >= 0) & (owner < count_ranks(all_axes))
        if self.settled:
            is_ours &= _along(self.settled, owner, all_axes) == lax.axis_index(self.settled)
        ranks = _along(self.axes, owner, all_axes)
        same = (ranks[:, :, None] == ranks[:, None, :]) & is_ours[:, None, :]
        return ranks, is_ours & ~jnp.tril(same, -1).any(axis=2)

    def _sent(self, work: Work, queues: Slots, start: Any) -> Work:
        """The work that arrives in the round which starts at that place of the queues."""
        places = start + jnp.arange(self.rows, dtype=jnp.int32)[None, :]
        is_filled = places < queues.group_sizes[:, None]
        rows = jnp.where(is_filled, queues.group_starts[:, None] + places, 0).ravel()
        pick = functools.partial(take, indices=take(queues.token_of_row, rows))
        tokens, dy = bits.picked((work.operands.tokens, work.dy), pick)
        tokens = tokens._replace(ids=jnp.where(is_filled.reshape(-1, 1), tokens.ids, -1))
        return work.on(*bits.picked((tokens, dy), self._swap))

    def _swap(self, rows: jax.Array) -> jax.Array:
        return lax.all_to_all(rows, self.axes, 0, 0, tiled=True)


def _along(axes: Axes, rank: jax.Array, all_axes: Axes) -> jax.Array:
    """The index along `axes` of a rank that is numbered along `all_axes`."""
    index = jnp.zeros_like(rank)
    for axis in axes:
        size, stride = count_ranks((axis,)), count_ranks(all_axes[all_axes.index(axis) + 1 :])
        index = index * size + rank // stride % size
    return index
