"""A block's router: from tokens to experts and weights, in float32."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_megamoe.layers.moe.config import MoEConfig
from jax_megamoe.layers.moe.norm import normed
from jax_megamoe.layers.state import Arrays
from jax_megamoe.moe.routing import route, sparsemixer, weigh


class Routing(NamedTuple):
    """What the router decided: int32 ids and f32 weights `[..., K]`, and f32 logits `[..., E]`."""

    topk_ids: Array
    topk_weights: Array
    logits: Array


def apply_router(
    config: MoEConfig, arrays: Arrays, x: Array, token_ids: Array | None
) -> tuple[Routing, Array | None]:
    """The routing, and the shared experts' weights `[..., num_shared]`, or None if they are 1."""
    x = x.astype(jnp.float32)
    all_logits = _logits(config, arrays, x)
    logits = all_logits[..., : config.num_choices]
    topk_ids, weights = _choose(config, arrays, logits, token_ids)
    if joint := config.shared_weighting == "joint":
        ids = jnp.concatenate([topk_ids, config.num_choices + shared_ids(config, topk_ids)], -1)
        weights = weigh(all_logits, ids, **_scoring(config))
    if config.use_global_scale:
        weights *= arrays["global_scale"].astype(jnp.float32)[0]

    shared_weights = None
    if joint:
        weights, shared_weights = jnp.split(weights, [config.top_k], axis=-1)
    elif config.shared_weighting == "sigmoid":
        shared_weights = jax.nn.sigmoid(_project(x, arrays["shared_router"]))
    if config.shared_intermediate and config.shared_scale != 1:
        if shared_weights is None:
            shared_weights = jnp.ones_like(shared_ids(config, topk_ids), jnp.float32)
        shared_weights *= jnp.float32(config.shared_scale)
    if config.use_expert_scale:
        scales = lax.broadcast_to_rank(arrays["expert_scale"].astype(jnp.float32), logits.ndim)
        weights *= jnp.take_along_axis(jnp.zeros_like(logits) + scales, topk_ids, axis=-1)
    return Routing(topk_ids, weights, logits), shared_weights


def shared_ids(config: MoEConfig, topk_ids: Array) -> Array:
    """Every shared expert's number, for each token: `[..., num_shared]`."""
    numbers = jnp.arange(config.num_shared, dtype=jnp.int32)
    return jnp.zeros_like(topk_ids[..., :1]) + lax.broadcast_to_rank(numbers, topk_ids.ndim)


def _logits(config: MoEConfig, arrays: Arrays, x: Array) -> Array:
    logits = _project(normed(config, arrays, "router", x), arrays["router"])
    if config.use_router_bias:
        logits += lax.broadcast_to_rank(arrays["router_bias"].astype(jnp.float32), logits.ndim)
    if config.logit_scale != 1:
        logits *= jnp.float32(config.logit_scale)
    if cap := config.logit_cap:
        logits = cap * jnp.tanh(logits / cap)
    return logits


def _choose(
    config: MoEConfig, arrays: Arrays, logits: Array, token_ids: Array | None
) -> tuple[Array, Array]:
    if token_ids is not None:
        rows = arrays["hash_table"].at[token_ids]
        topk_ids = rows.get(mode="fill", fill_value=-1, wrap_negative_indices=False)
        return topk_ids, weigh(logits, topk_ids, **_scoring(config))
    if config.sparsemixer_eps is not None:
        topk_ids, weights = sparsemixer(logits, config.top_k, config.sparsemixer_eps)
        return topk_ids, weights * jnp.float32(config.scale)
    return route(
        logits,
        config.top_k,
        choice_bias=arrays.get("choice_bias"),
        num_groups=config.num_groups,
        top_groups=config.top_groups,
        group_best=config.group_best,
        choose_by=config.choose_by,
        **_scoring(config),
    )


def _scoring(config: MoEConfig) -> dict[str, Any]:
    return dict(score=config.score, renormalize=config.renormalize, scale=config.scale)


def _project(x: Array, kernel: Array) -> Array:
    return jnp.matmul(x, kernel.astype(jnp.float32), precision=lax.Precision.HIGHEST)
