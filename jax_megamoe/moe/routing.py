"""From router logits to each token's experts and their weights, the same in any batch."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_megamoe.quant.constant import constant
from jax_megamoe.runtime.arguments import INT32_MAX, as_array, saturated
from jax_megamoe.runtime.repeatable import exp, in_float32, ordered_sum, rounded, scaled, softplus

Score = Literal["softmax", "sigmoid", "sqrt_softplus"]

# Infinite logits are clipped to this, so that differences between them are numbers.
_LARGEST_LOGIT = 1e30
_ABSENT = -4 * _LARGEST_LOGIT  # The logarithm of a score of 0.

ONE_CHOICE = (
    "with top_k=1, renormalize must be given: True makes every weight 1, so that the router gets "
    "no gradient, and False weighs each expert by its score"
)


def _log_sqrt_softplus(logits: Array) -> Array:
    # Below -20 softplus(z) is exp(z) in f32, and further down it underflows to log(0).
    tiny = logits < -20
    return 0.5 * jnp.where(tiny, logits, jnp.log(softplus(jnp.where(tiny, 0, logits))))


# Scores are handled as logarithms: ratios and gradients then survive scores that underflow.
# Those of "softmax" are yet to be divided by their sum over all experts.
LOG_SCORES: dict[str, Callable[[Array], Array]] = {
    "softmax": lambda logits: logits,
    "sigmoid": lambda logits: -softplus(-logits),
    "sqrt_softplus": _log_sqrt_softplus,
}


def route(
    logits: ArrayLike,
    top_k: int,
    *,
    score: Score = "softmax",
    renormalize: bool | None = None,
    scale: float = 1.0,
    choice_bias: ArrayLike | None = None,
    num_groups: int = 1,
    top_groups: int | None = None,
    group_best: int = 2,
    choose_by: Literal["scores", "logits"] = "scores",
    topk_ids: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Chooses each token's experts and their weights, in float32.

    A token's ids and weights are the same, bit for bit, in any batch and under any transformation.
    Weights and their gradients stay finite however small the scores are.

    Args:
        logits: `[..., E]`, the router's output.
        top_k: experts per token.
        score: how logits become scores: `"softmax"`, `"sigmoid"` or `"sqrt_softplus"`.
        renormalize: whether to divide the chosen scores by their sum. It is on by default. With
            `top_k=1` that makes every weight 1, so `grad` raises unless you pass `True` or `False`.
        scale: multiplies the weights last.
        choice_bias: `[E]`, added when choosing the experts but not to their weights. It gets no
            gradient.
        num_groups: splits the experts into this many equal groups of consecutive ids.
        top_groups: each token chooses only within its best `top_groups` groups.
        group_best: a group is ranked by the sum of its best `group_best` experts.
        choose_by: what `choice_bias` is added to, and what groups are ranked by.
        topk_ids: `[..., top_k]`, a recorded choice to replay. These experts are used, in this
            order, with the weights that `logits` give them. An id that names no expert becomes
            -1, with a weight of 0.

    Returns:
        `topk_ids`, int32 `[..., top_k]`, best first with ties to the lower id, and
        `topk_weights`, float32 of the same shape.

    Example:
        >>> route(jnp.array([[0.0, 2.0, 2.0, 1.0]]), 2)
        (Array([[1, 2]], dtype=int32), Array([[0.5, 0.5]], dtype=float32))
    """
    logits = as_logits(logits, score)
    check_choice(logits.shape[-1], top_k, num_groups, top_groups, group_best, choose_by)
    bias = None if choice_bias is None else _as_choice_bias(choice_bias, logits)
    if topk_ids is None:
        groups = num_groups, top_groups or num_groups, group_best
        ids = _choose(lax.stop_gradient(logits), bias, top_k, score, choose_by, *groups)
    else:
        ids = recorded_ids(topk_ids, (*logits.shape[:-1], top_k), logits.shape[-1])

    if renormalize is None:
        logits, renormalize = constant(logits, ONE_CHOICE) if top_k == 1 else logits, True
    return ids, weigh(logits, ids, score, bool(renormalize), jnp.float32(scale))


@partial(jax.jit, static_argnames=("score", "renormalize"), inline=True)
def weigh(logits: Array, topk_ids: Array, score: Score, renormalize: bool, scale: Array) -> Array:
    """The weights `[..., K]` that `route` gives to experts chosen by any means; 0 for id -1.

    `logits` are from `as_logits`.
    """
    chosen = LOG_SCORES[score](jnp.take_along_axis(logits, topk_ids, axis=-1))
    chosen = jnp.where(topk_ids < 0, _ABSENT, rounded(chosen))
    weights = _shares(chosen, chosen) if renormalize else _scores(chosen, logits, score)
    return scaled(jnp.where(topk_ids < 0, 0, weights), scale)


@partial(jax.jit, static_argnums=(1, 2), inline=True)
def sparsemixer(
    logits: ArrayLike, top_k: int, eps: float, topk_ids: Array | None = None
) -> tuple[Array, Array]:
    """The ids and weights of SparseMixer (Liu et al., 2023) at inference, as Phi-3.5-MoE routes.

    Each choice is weighed by a softmax over itself and the experts not yet chosen whose logits are
    at most a relative `2 * eps` below its own. `topk_ids`, from `recorded_ids`, are replayed.
    """
    logits = as_logits(logits, "softmax")
    if topk_ids is None:
        topk_ids = _best(lax.stop_gradient(logits), top_k)[1]
    chosen = jnp.take_along_axis(logits, topk_ids, axis=-1)[..., None]  # [..., K, 1]
    others = logits[..., None, :]
    is_chosen = jax.nn.one_hot(topk_ids, logits.shape[-1], dtype=jnp.int32)
    taken_before = (jnp.cumsum(is_chosen, axis=-2) > 0) & (is_chosen == 0)
    far = chosen - others > 2 * eps * jnp.maximum(jnp.abs(others), chosen)
    rivals = jnp.where(taken_before | far, _ABSENT, others)
    weights = _shares(jnp.where(topk_ids[..., None] < 0, _ABSENT, chosen), rivals)[..., 0]
    return topk_ids, jnp.where(topk_ids < 0, 0, weights)


def recorded_ids(topk_ids: ArrayLike, shape: tuple[int, ...], num_experts: int) -> Array:
    """Checked ids of that shape as int32, with -1 in place of each that names no expert."""
    given = as_array(topk_ids)
    if not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(f"topk_ids must be an integer array; got {given.dtype}")
    if given.shape != shape:
        raise ValueError(
            f"topk_ids has shape {given.shape}; it needs top_k={shape[-1]} ids for each token, "
            f"{shape}"
        )
    ids = saturated(given)
    return jnp.where((ids >= 0) & (ids < num_experts), ids, -1)


def check_choice(
    num_experts: int,
    top_k: int,
    num_groups: int,
    top_groups: int | None,
    group_best: int,
    choose_by: str,
) -> None:
    """Raises unless `top_k` experts can be chosen within these group limits."""
    check_count("top_k", top_k)
    check_count("num_groups", num_groups)
    check_count("group_best", group_best)
    if choose_by not in ("scores", "logits"):
        raise ValueError(f"choose_by must be 'scores' or 'logits'; got {choose_by!r}")
    if top_k > num_experts:
        raise ValueError(f"top_k={top_k} must be at most the number of experts, {num_experts}")
    if num_experts % num_groups:
        raise ValueError(f"num_groups={num_groups} must divide the {num_experts} experts")
    if top_groups is None:
        return
    check_count("top_groups", top_groups)
    if top_groups > num_groups:
        raise ValueError(f"top_groups={top_groups} must be at most num_groups={num_groups}")
    if top_k > (eligible := top_groups * (num_experts // num_groups)):
        raise ValueError(
            f"top_groups={top_groups} leaves {eligible} experts to choose from, fewer than "
            f"top_k={top_k}; raise top_groups or lower top_k"
        )


def check_score(score: str) -> None:
    """Raises unless `score` names a scoring function."""
    if score not in LOG_SCORES:
        raise ValueError(f"score must be one of {', '.join(map(repr, LOG_SCORES))}; got {score!r}")


def _shares(logs: Array, among: Array) -> Array:
    """`exp(logs) / sum(exp(among))`, along the last axis."""
    # The barrier keeps XLA:GPU from giving the exps, in some programs, to another code generator.
    largest = lax.optimization_barrier(lax.stop_gradient(among).max(axis=-1, keepdims=True))
    # XLA would choose, by the shapes, whether to divide or to multiply by the reciprocal.
    return scaled(exp(logs - largest), 1 / ordered_sum(exp(among - largest)))


def _scores(logs: Array, logits: Array, score: Score) -> Array:
    """From the `LOG_SCORES` of some of these logits."""
    return _shares(logs, logits) if score == "softmax" else exp(logs)


@partial(jax.jit, static_argnums=range(2, 8), inline=True)
def _choose(
    logits: Array,
    bias: Array | None,
    top_k: int,
    score: Score,
    choose_by: str,
    num_groups: int,
    top_groups: int,
    group_best: int,
) -> Array:
    # Every score rises with its logit, and logits still differ where scores saturate.
    merit, grouped = logits, top_groups < num_groups
    if choose_by == "scores" and (bias is not None or grouped):
        merit = _scores(LOG_SCORES[score](logits), logits, score)
    if bias is not None:
        merit += rounded(bias)
    if grouped:
        merit = _mask_losing_groups(merit, num_groups, top_groups, group_best)
    return _best(merit, top_k)[1]


def _best(merit: Array, count: int) -> tuple[Array, Array]:
    """`lax.top_k`, which by itself would rank -0.0 below 0.0, and a NaN by its sign."""
    return lax.top_k(jnp.where(jnp.isnan(merit), jnp.inf, jnp.where(merit == 0, 0, merit)), count)


def _mask_losing_groups(merit: Array, num_groups: int, top_groups: int, group_best: int) -> Array:
    group_size = merit.shape[-1] // num_groups
    groups = merit.reshape(*merit.shape[:-1], num_groups, group_size)
    best, _ = _best(groups, min(group_best, group_size))
    _, winners = _best(ordered_sum(best)[..., 0], top_groups)
    won = jax.nn.one_hot(winners, num_groups, dtype=bool).any(axis=-2)
    # Not 0: a negative choice bias would rank a masked expert above an eligible one.
    return jnp.where(won[..., None], groups, -jnp.inf).reshape(merit.shape)


def check_count(name: str, value: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a Python int, static under jit; got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1; got {value}")
    if value > INT32_MAX:
        raise ValueError(f"{name} must be below 2^31; got {value}")


def as_logits(logits: ArrayLike, score: str) -> Array:
    check_score(score)
    logits = jnp.asarray(logits)
    if not jnp.issubdtype(logits.dtype, jnp.floating):
        raise TypeError(f"logits must be a float array; got {logits.dtype}")
    if logits.ndim == 0:
        raise ValueError("logits must have shape [..., num_experts]; got a scalar")
    return _clipped(logits)


@partial(jax.jit, inline=True)
def _clipped(logits: Array) -> Array:
    # XLA would work on constant logits as it compiles, with another exp than a program's.
    logits = in_float32(lax.optimization_barrier(logits))
    return jnp.clip(logits, -_LARGEST_LOGIT, _LARGEST_LOGIT)


def _as_choice_bias(choice_bias: ArrayLike, logits: Array) -> Array:
    bias = jnp.asarray(choice_bias, jnp.float32)
    if bias.shape != logits.shape[-1:]:
        raise ValueError(
            f"choice_bias has shape {bias.shape}; it needs one value per expert, "
            f"{logits.shape[-1:]}"
        )
    return lax.broadcast_to_rank(lax.stop_gradient(bias), logits.ndim)
