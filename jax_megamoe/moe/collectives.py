"""Expert parallelism over XLA's collectives: gather the tokens, run local experts, scatter sums."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_megamoe.moe.formats import narrowed
from jax_megamoe.moe.operands import Operands, Options, Tokens
from jax_megamoe.runtime.axes import all_gather_bytes, count_ranks, vary_alike

Rows = TypeVar("Rows")


def through_collectives(
    run_locally: Callable[[Operands, Options], jax.Array], operands: Operands, options: Options
) -> jax.Array:
    """The sum over `options.token_axes` of what each rank's experts make of this rank's tokens."""
    tuning = dataclasses.replace(options.tuning, spread=count_ranks(options.axes))
    alone = dataclasses.replace(options, axes=(), token_axes=(), workspace=None, tuning=tuning)
    return sum_at_home(run_locally(seen_by_this_rank(operands, options), alone), options)


def seen_by_this_rank(operands: Operands, options: Options) -> Operands:
    """Every rank's tokens, with ids counted from this rank's first expert."""
    if not options.axes:
        return operands
    tokens = operands.tokens
    if options.token_axes:
        tokens = tokens._replace(x=narrowed(tokens.x, options.format))
    x, ids, weights, _ = gather(tokens, options)
    rank = lax.axis_index(options.axes)
    # The shared experts must count once, so each rank applies them to its own run of tokens.
    use_shared = None
    if operands.shared is not None:
        run_length = -(-len(ids) // count_ranks(options.axes))
        use_shared = jnp.arange(len(ids), dtype=jnp.int32) // run_length == rank
    local_ids = ids - rank * operands.experts.num_experts
    return vary_alike(operands._replace(tokens=Tokens(x, local_ids, weights, use_shared)))


def gather(rows: Rows, options: Options) -> Rows:
    if not options.token_axes:
        return rows
    return jax.tree.map(lambda leaf: all_gather_bytes(leaf, options.token_axes), rows)


def sum_at_home(rows: Rows, options: Options) -> Rows:
    return lax.psum_scatter(rows, options.token_axes, tiled=True) if options.token_axes else rows
