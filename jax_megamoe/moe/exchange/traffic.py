"""For `explain`: the bytes that a rank receives in the forward pass."""

from typing import Any

import jax

from jax_megamoe.moe.arithmetic import narrowed
from jax_megamoe.moe.turns import Work
from jax_megamoe.runtime import account
from jax_megamoe.runtime.arguments import for_partial_sums
from jax_megamoe.runtime.axes import Axes, are_mesh_axes, count_ranks


def note_hop(how: str, axes: Axes, rows: int, work: Work) -> None:
    """`rows` tokens come from each other rank, and as many partial sums."""
    tokens, options = work.operands.tokens, work.options
    y = _y(work, options.out_dtype) if options.gives_y else None
    there_and_back = account.count_bytes((tokens, y))
    account.note_exchange(how, (count_ranks(axes) - 1) * there_and_back * rows / len(tokens.ids))


def note_peers(work: Work) -> None:
    """What a kernel fetches follows the routing, which is taken to be even."""
    tokens, options = work.operands.tokens, work.options
    rows = jax.eval_shape(lambda x: narrowed(x, options.arithmetic), tokens.x)
    ranks, slots = count_ranks(options.axes), tokens.ids.shape[1] / options.spread
    moved = account.count_bytes((rows, _y(work, options.arithmetic.results))) * slots / ranks
    from_each = account.count_bytes(tokens.ids) + moved
    account.note_exchange("through the workspace", (ranks - 1) * from_each)


def note_sums(work: Work) -> None:
    """Over the axes along which the ranks have the same tokens."""
    options = work.options
    over_tensor = tuple(axis for axis in options.tensor_axes if are_mesh_axes((axis,)))
    sums = {
        options.replicated_axes: options.out_dtype,
        over_tensor: for_partial_sums(options.x_dtype),
    }
    for axes in filter(None, sums):
        share = 2 * (1 - 1 / count_ranks(axes))
        account.note_exchange(
            f"psum over {axes}", share * account.count_bytes(_y(work, sums[axes]))
        )


def _y(work: Work, dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(work.operands.tokens.x.shape, dtype)
