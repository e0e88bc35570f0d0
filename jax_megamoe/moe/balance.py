"""How evenly the tokens fall on the experts."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_megamoe.moe.routing import LOG_SCORES, Score, as_logits, check_count
from jax_megamoe.runtime.arguments import as_array, check_countable, saturated


def expert_counts(topk_ids: ArrayLike, num_experts: int) -> Array:
    """How many times each expert was chosen: int32 `[num_experts]`.

    Ids below 0 or at least `num_experts` are skipped, as in `mega_moe`. Inside `shard_map` this
    counts one rank's tokens; `psum` it for all ranks.

    Example:
        >>> expert_counts(jnp.array([[0, 2], [2, -1]]), 4)
        Array([1, 0, 2, 0], dtype=int32)
    """
    check_count("num_experts", num_experts)
    bins = _as_bins(topk_ids, num_experts)
    check_countable("slots", bins.size)
    # With Explicit mesh axes a scatter must be told how to shard its result.
    sharding = jax.typeof(bins).sharding
    replicated = sharding.update(spec=PartitionSpec()) if any(sharding.spec) else None
    counts = jnp.zeros(num_experts, jnp.int32, device=replicated)
    return counts.at[bins].add(1, mode="drop", out_sharding=replicated)


def load_balancing_loss(
    logits: ArrayLike,
    topk_ids: ArrayLike,
    *,
    score: Score = "softmax",
    axis_name: Hashable | None = None,
) -> Array:
    """The auxiliary loss of Switch Transformers: 1 when load is even, and up to E when not.

    It is `E * sum_e(share of choices that name e * mean probability of e)`, where a token's
    probabilities are its scores divided by their sum. transformers' `load_balancing_loss_func`
    is `top_k` times this.

    Args:
        logits: `[..., E]`, the router's output. The gradient flows here.
        topk_ids: `[..., K]`. Set a padding token's ids to -1 to leave it out.
        score: as in `route`.
        axis_name: inside `shard_map`, the axis or axes whose tokens count as one batch.

    Example:
        >>> load_balancing_loss(jnp.zeros((2, 4)), jnp.array([[0, 1], [2, 3]]))
        Array(1., dtype=float32)
    """
    logits = as_logits(logits, score)
    num_experts = logits.shape[-1]
    bins = _as_bins(topk_ids, num_experts)
    if bins.ndim != logits.ndim or bins.shape[:-1] != logits.shape[:-1]:
        raise ValueError(
            f"topk_ids has shape {bins.shape}; logits of shape {logits.shape} need "
            f"{logits.shape[:-1]} followed by top_k"
        )
    routed = (bins < num_experts).any(axis=-1, keepdims=True)
    probabilities = jax.nn.softmax(LOG_SCORES[score](jnp.where(routed, logits, 0)))
    mass = jnp.where(routed, probabilities, 0).sum(axis=range(logits.ndim - 1))
    counts = expert_counts(bins, num_experts).astype(jnp.float32)
    if axis_name is not None:
        mass, counts = lax.psum((mass, counts), axis_name)
    # Each token brings a mass of 1, so the floors only matter when there is no token.
    shares = counts / jnp.maximum(counts.sum(), 0.5)
    return num_experts * jnp.sum(shares * mass) / jnp.maximum(mass.sum(), 0.5)


def _as_bins(topk_ids: ArrayLike, num_experts: int) -> Array:
    """The ids as int32, with `num_experts` in place of each one that is skipped."""
    ids = as_array(topk_ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"topk_ids must be an integer array; got {ids.dtype}")
    ids = saturated(ids)
    return jnp.where((ids >= 0) & (ids < num_experts), ids, num_experts)
