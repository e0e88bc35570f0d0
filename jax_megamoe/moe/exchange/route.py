"""`Exchange`: the hops of one call, and the pass that they wrap."""

import contextlib
import dataclasses
import functools
import math
from fractions import Fraction

import jax.numpy as jnp
from jax import lax

from jax_megamoe.moe.arithmetic import narrowed
from jax_megamoe.moe.exchange.all_gather import AllGather
from jax_megamoe.moe.exchange.all_to_all import AllToAll
from jax_megamoe.moe.exchange.merging import with_merged_slots
from jax_megamoe.moe.exchange.traffic import note_hop
from jax_megamoe.moe.turns import Step, Sums, Work
from jax_megamoe.runtime.axes import Axes, are_mesh_axes, count_ranks, vary_alike
from jax_megamoe.runtime.choice import Refused

Hop = AllGather | AllToAll


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Ids stay those of all ranks' experts until the tokens arrive.

    Attributes:
        outer: The hops that lead to the ranks of a workspace.
        inner: The rest, whose place a kernel may take.
        slots: The shape of a rank's ids once the tokens have arrived.
        own_slots: How many of those fall on its experts with even routing.
        merges_slots: Whether a rank then gives a token one slot for each of its experts.
    """

    outer: tuple[Hop, ...]
    inner: tuple[Hop, ...]
    slots: tuple[int, int]
    own_slots: Fraction
    merges_slots: bool

    @property
    def is_one_all_gather(self) -> bool:
        """Then the tokens arrive in the order of their ranks, as a kernel with peers takes them."""
        return not self.outer and [type(hop) for hop in self.inner] == [AllGather]

    @property
    def spread(self) -> int:
        """As in `Options`, once the tokens have arrived."""
        return _spread(math.prod(self.slots), self.own_slots)

    def around(self, step: Step, work: Work, with_peers: Step | None = None) -> Sums:
        """What all ranks' `step`s make of this rank's tokens.

        Args:
            step: A pass on one rank, over its own experts.
            with_peers: A pass on the ranks of the workspace, together. It may raise `Refused`.
        """
        if not work.options.axes:
            return step(work)

        def on_one_rank(work: Work) -> Sums:
            work = _arrived(work, work.options.axes, self.spread)
            return with_merged_slots(step, work) if self.merges_slots else step(work)

        def within_host(work: Work) -> Sums:
            if with_peers and (workspace := work.options.workspace):
                outer_axes = work.options.axes[: -len(workspace.axes)]
                spread = _spread(work.operands.tokens.ids.size, self.own_slots)
                with contextlib.suppress(Refused):
                    return with_peers(_arrived(work, outer_axes, spread))
            return _through(self.inner, on_one_rank, work)

        return _through(self.outer, within_host, work)


def _spread(slots: int, own_slots: Fraction) -> int:
    return max(slots // own_slots, 1)


def _through(hops: tuple[Hop, ...], step: Step, work: Work) -> Sums:
    if not hops:
        return step(work)
    tokens, options = work.operands.tokens, work.options
    # Over an axis of `vmap`, JAX differentiates the hop itself, and stops at a `QArray`.
    if are_mesh_axes(options.axes):
        work = work.on(tokens._replace(x=narrowed(tokens.x, options.arithmetic)), work.dy)
    note_hop(str(hops[0]), hops[0].axes, hops[0].rows, work)
    return hops[0].around(functools.partial(_through, hops[1:], step), work)


def _arrived(work: Work, axes: Axes, spread: int) -> Work:
    """The work of the ranks that are at one place along `axes`, with ids counted from theirs."""
    if not axes:
        return work
    operands, options = work.operands, work.options
    tokens, index, rest = operands.tokens, lax.axis_index(axes), options.axes[len(axes) :]
    first_id = index * count_ranks(rest) * operands.experts.num_experts
    tokens = tokens._replace(ids=tokens.ids - first_id)
    if operands.shared is not None:
        # The shared experts must count once, so each rank applies them to its own run of tokens.
        run_length = -(-len(tokens.ids) // count_ranks(axes))
        runs = jnp.arange(len(tokens.ids), dtype=jnp.int32) // run_length
        tokens = tokens._replace(use_shared=runs == index)
    alone = options.on_one_rank(spread)
    if rest:
        alone = dataclasses.replace(alone, axes=rest, token_axes=rest, workspace=options.workspace)
    operands, dy = vary_alike((operands._replace(tokens=tokens), work.dy))
    return Work(operands, alone, dy)
