"""A block's router: from tokens to experts and weights, in float32."""

from functools import partial
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.nn.initializers import ones, zeros
from jax.typing import DTypeLike

from jax_megamoe.layers.base import check_input, frozen, is_number, lecun_normal, optional
from jax_megamoe.layers.moe.norms import Norms
from jax_megamoe.layers.moe.projections import projected
from jax_megamoe.layers.state import Arrays, Initializer, Weight
from jax_megamoe.moe import routing
from jax_megamoe.runtime.arguments import as_array, saturated
from jax_megamoe.runtime.repeatable import in_float32, ordered_sum, rounded, scaled, tanh


class Tokens(NamedTuple):
    """What a call has for each token: `[..., hidden]`, and integers and bools `[...]` or None."""

    x: Array
    token_ids: Array | None
    mask: Array | None
    topk_ids: Array | None = None  # `[..., top_k]`, a recorded choice to replay.

    def unless_padding(self, array: Array, fill: int = 0) -> Array:
        return array if self.mask is None else jnp.where(self.mask[..., None], array, fill)


class Routing(NamedTuple):
    """What the router decided: int32 ids and f32 weights `[..., K]`, and f32 logits `[..., E]`."""

    topk_ids: Array
    topk_weights: Array
    logits: Array


@frozen
class Router(Norms):
    # As in `route`. With `top_k=1`, `renormalize` must be given.
    score: routing.Score = "softmax"
    renormalize: bool | None = None
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int | None = None
    group_best: int = 2
    choose_by: Literal["scores", "logits"] = "scores"

    router_init: Initializer = lecun_normal  # For its `(hidden, num_experts)` kernel.
    router_dtype: DTypeLike | None = None  # Of its parameters. None is `param_dtype`.
    use_router_bias: bool = False  # The logits have a bias.
    logit_scale: float = 1.0  # Multiplies the logits.
    logit_cap: float | None = None  # They then become `cap * tanh(logits / cap)`.
    use_choice_bias: bool = False  # Keep `route`'s `choice_bias`, which gradients do not train.
    hash_vocab_size: int | None = optional(None, on=1)  # Take ids from a table, by token id.
    sparsemixer_eps: float | None = None  # Weigh by `sparsemixer` with this margin, not by scores.
    use_expert_scale: bool = False  # A learned factor for each expert multiplies its weight.
    use_global_scale: bool = False  # One learned factor multiplies all weights.
    identity_experts: int = 0  # Further choices, which return their input.

    def __post_init__(self) -> None:
        # A lone weight, divided by itself, would leave the router without a gradient.
        is_lone = self.top_k == 1 and not self.num_joint
        if self.renormalize is None and (self.sparsemixer_eps is not None or not is_lone):
            object.__setattr__(self, "renormalize", self.sparsemixer_eps is None)

    @property
    def num_choices(self) -> int:
        """How many ids it chooses from."""
        return self.num_experts + self.identity_experts

    @property
    def num_joint(self) -> int:
        """How many further experts it scores, which every token takes beside its chosen ones."""
        return 0

    def check(self) -> None:
        super().check()
        self.check_sizes("hash_vocab_size", "identity_experts")
        routing.check_score(self.score)
        groups = self.num_groups, self.top_groups, self.group_best
        routing.check_choice(self.num_choices, self.top_k, *groups, self.choose_by)
        if self.renormalize is None:
            raise ValueError(routing.ONE_CHOICE)
        self.require(is_number(self.scale), "scale", "a finite number")
        self.require(is_number(self.logit_scale), "logit_scale", "a finite number")
        cap, eps = self.logit_cap, self.sparsemixer_eps
        self.require(cap is None or is_number(cap, above=0), "logit_cap", "None or above 0")
        if eps is None:
            return
        self.require(is_number(eps) and eps >= 0, "sparsemixer_eps", "None or at least 0")
        chooses = self.use_choice_bias or self.hash_vocab_size or self.num_groups > 1
        if chooses or self.renormalize or self.score != "softmax" or self.num_joint:
            raise ValueError(
                "sparsemixer_eps chooses and weighs by the logits alone, so it excludes "
                "use_choice_bias, hash_vocab_size, num_groups, score, renormalize and "
                "shared_weighting='joint'"
            )

    def router_weights(self) -> list[Weight]:
        """What decides the experts and their weights."""
        count, dtype = self.num_choices, self.router_dtype or self.param_dtype
        scored = count + self.num_joint
        weights = [Weight("router", (self.hidden, scored), dtype, self.router_init, annotated=True)]
        if self.use_router_bias:
            weights += [Weight("router_bias", (scored,), dtype, zeros)]
        if self.use_choice_bias:
            weights += [Weight("choice_bias", (count,), jnp.float32, zeros, trainable=False)]
        if self.hash_vocab_size:
            shape, init = (self.hash_vocab_size, self.top_k), partial(_round_robin, count)
            weights += [Weight("hash_table", shape, jnp.int32, init, trainable=False)]
        if "router" in self.norms:
            weights += [Weight("router_norm", (self.hidden,), dtype, ones)]
        if self.use_expert_scale:
            weights += [Weight("expert_scale", (count,), dtype, ones)]
        if self.use_global_scale:
            weights += [Weight("global_scale", (1,), dtype, ones)]
        return weights

    def checked_tokens(self, x: Array, token_ids: Any, mask: Any, topk_ids: Any = None) -> Tokens:
        check_input(x, "hidden", self.hidden)
        if topk_ids is not None:
            topk_ids = routing.recorded_ids(topk_ids, (*x.shape[:-1], self.top_k), self.num_choices)
        if not self.hash_vocab_size or topk_ids is not None:
            token_ids = None
        elif token_ids is None:
            raise ValueError(
                f"this layer is hash-routed, so it needs token_ids of shape {x.shape[:-1]}"
            )
        else:
            token_ids = saturated(_per_token("token_ids", token_ids, x, "an integer", "integral"))
        if mask is not None:
            mask = _per_token("mask", mask, x, "a bool or integer", ("bool", "integral")) != 0
        return Tokens(x, token_ids, mask, topk_ids)

    def route(
        self, arrays: Arrays, x: Array, tokens: Tokens, layer: Array | None = None
    ) -> tuple[Routing, Array]:
        """The routing of `x`, and the joint weights `[..., num_joint]`."""
        if "router" in self.norms:
            x = self.normed(arrays, "router", x, jnp.float32)
        all_logits = self.logits(arrays, "router", x, layer)
        if self.logit_scale != 1:
            all_logits = scaled(all_logits, self.logit_scale)
        if cap := self.logit_cap:
            all_logits = scaled(tanh(scaled(all_logits, 1 / cap)), cap)
        logits = all_logits[..., : self.num_choices]
        ids, weights = self._choose(arrays, logits, tokens)
        if self.num_joint:
            taken = jnp.concatenate([ids, self.num_choices + every_id(self.num_joint, x)], -1)
            weights = self._weigh(all_logits, taken)
        if self.use_global_scale:
            weights = scaled(weights, arrays["global_scale"])
        weights, joint_weights = weights[..., : self.top_k], weights[..., self.top_k :]
        if self.use_expert_scale:
            scales = lax.broadcast_to_rank(in_float32(arrays["expert_scale"]), logits.ndim)
            weights = scaled(weights, jnp.take_along_axis(jnp.zeros_like(logits) + scales, ids, -1))
        real = tokens.unless_padding
        return Routing(real(ids, -1), real(weights), real(logits)), joint_weights

    def logits(self, arrays: Arrays, name: str, x: Array, layer: Array | None = None) -> Array:
        """`x` through the router of that name, in float32."""
        return projected(arrays, name, x, self.implementation, jnp.float32, layer)

    def add_identity_experts(self, y: Array, x: Array, chosen: Routing) -> Array:
        """`y` plus their share of `x`. `mega_moe` skips their ids."""
        if not self.identity_experts:
            return y
        weights = jnp.where(chosen.topk_ids >= self.num_experts, chosen.topk_weights, 0)
        share = scaled(x, ordered_sum(weights))
        return rounded(y + rounded(share.astype(y.dtype)))

    def _choose(self, arrays: Arrays, logits: Array, tokens: Tokens) -> tuple[Array, Array]:
        if tokens.token_ids is not None:
            rows = arrays["hash_table"].at[tokens.token_ids]
            ids = rows.get(mode="fill", fill_value=-1, wrap_negative_indices=False)
            return ids, self._weigh(logits, ids)
        if self.sparsemixer_eps is not None:
            eps = self.sparsemixer_eps
            ids, weights = routing.sparsemixer(logits, self.top_k, eps, tokens.topk_ids)
            return ids, scaled(weights, self.scale)
        return routing.route(
            logits,
            self.top_k,
            score=self.score,
            renormalize=self.renormalize,
            scale=self.scale,
            choice_bias=arrays.get("choice_bias"),
            num_groups=self.num_groups,
            top_groups=self.top_groups,
            group_best=self.group_best,
            choose_by=self.choose_by,
            topk_ids=tokens.topk_ids,
        )

    def _weigh(self, logits: Array, ids: Array) -> Array:
        logits = routing.as_logits(logits, self.score)
        return routing.weigh(logits, ids, self.score, self.renormalize, jnp.float32(self.scale))


def every_id(count: int, x: Array) -> Array:
    """The numbers of that many experts, for each token of `x`: `[..., count]`."""
    numbers = lax.broadcast_to_rank(jnp.arange(count, dtype=jnp.int32), x.ndim)
    return jnp.zeros_like(x[..., :1], jnp.int32) + numbers


def _per_token(name: str, value: Any, x: Array, described: str, kinds: Any) -> Array:
    array = as_array(value)
    if not jnp.isdtype(array.dtype, kinds):
        raise TypeError(f"{name} must be {described} array; got {array.dtype}")
    if array.shape != x.shape[:-1]:
        raise ValueError(
            f"{name} has shape {array.shape}; x of shape {x.shape} needs {x.shape[:-1]}"
        )
    return array


def _round_robin(num_experts: int, key: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
    return jnp.arange(shape[0] * shape[1], dtype=dtype).reshape(shape) % num_experts
