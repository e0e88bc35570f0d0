"""The layer in jnp, for any platform and any shape."""

import jax
import jax.numpy as jnp

from jax_megamoe.moe import grouped
from jax_megamoe.moe.experts import Experts
from jax_megamoe.moe.formats import rounded
from jax_megamoe.moe.operands import Operands, Options, Tokens


def forward(operands: Operands, options: Options) -> jax.Array:
    """One rank's result, `[T, H]`."""
    tokens, experts, shared, layer = operands
    y = _weighted_sum(tokens, experts, layer, options)
    if shared is not None:
        y += _weighted_sum(grouped.routed_to_all(tokens, shared), shared, layer, options)
    return y.astype(options.out_dtype)


def _weighted_sum(
    tokens: Tokens, experts: Experts, layer: jax.Array, options: Options
) -> jax.Array:
    x = rounded(tokens.x, options.format.rows)
    slots = grouped.SortedSlots(tokens.ids, experts.num_experts)

    def run_expert(expert_idx: jax.Array, results: jax.Array) -> jax.Array:
        expert = grouped.expert_values(experts, grouped.index_of(experts, layer, expert_idx))

        def run_tile(tile: grouped.Tile, results: jax.Array) -> jax.Array:
            rows = grouped.take_rows(x, tile.tokens)
            rows = grouped.apply_expert(rows, expert, options)
            return results.at[tile.slots].set(rows, mode="drop")

        return slots.for_each_tile(expert_idx, run_tile, results)

    # float32 holds the rounded values too: XLA:CPU widens a whole bfloat16 array to update a row.
    results = slots.for_each_expert(run_expert, jnp.zeros((tokens.ids.size, x.shape[1]), x.dtype))
    weights = jnp.where(slots.valid, tokens.weights, 0)
    return (weights[..., None] * results.reshape(*weights.shape, -1)).sum(axis=1)
