"""The hop that sends every token to every rank."""

import dataclasses

import jax
from jax import lax

from jax_megamoe.moe.turns import Step, Sums, Work
from jax_megamoe.runtime.axes import Axes, all_gather_bytes, psum_scatter


@dataclasses.dataclass(frozen=True)
class AllGather:
    axes: Axes
    rows: int  # That a rank sends to each of the others.

    def __str__(self) -> str:
        return f"all_gather and psum_scatter over {self.axes}"

    def around(self, step: Step, work: Work) -> Sums:
        rows = work.operands.tokens, work.dy
        sums = step(work.on(*jax.tree.map(lambda leaf: all_gather_bytes(leaf, self.axes), rows)))
        at_home = jax.tree.map(lambda leaf: psum_scatter(leaf, self.axes), sums.by_token)
        return sums._replace(by_token=at_home)


def ids_of_all_ranks(work: Work) -> jax.Array:
    """As this rank would have them after one all-gather, counted from its own first expert."""
    operands, axes = work.operands, work.options.axes
    first_id = lax.axis_index(axes) * operands.experts.num_experts
    return all_gather_bytes(operands.tokens.ids, axes) - first_id
