"""The shared experts, which every token passes through, and what weighs them."""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from jax_megamoe.layers.base import frozen, is_number, optional
from jax_megamoe.layers.moe.experts import AnyExperts
from jax_megamoe.layers.moe.part import Rank
from jax_megamoe.layers.moe.router import Router, every_id
from jax_megamoe.layers.state import Arrays, Weight
from jax_megamoe.moe.activations import Activation
from jax_megamoe.runtime.repeatable import scaled, sigmoid


@frozen
class SharedExperts(AnyExperts, Router):
    shared_intermediate: int = optional(0, on=1)  # The width of one; 0 for none.
    num_shared: int = 1
    use_shared_bias: bool = False
    shared_activation: Activation | None = None  # None is `activation`.
    # "sigmoid" weighs them by a router of their own. With "joint" the block's router scores them
    # too, and they are renormalised with the chosen experts.
    shared_weighting: Literal["sigmoid", "joint"] | None = optional(None, on="sigmoid")
    shared_scale: float = 1.0  # Multiplies their results.

    @property
    def num_joint(self) -> int:
        return self.num_shared if self.shared_weighting == "joint" else 0

    @property
    def has_own_activation(self) -> bool:
        is_another = self.shared_activation not in (None, self.activation)
        return bool(self.shared_intermediate) and is_another

    def check(self) -> None:
        self.check_sizes("shared_intermediate", "num_shared")  # The router's check reads them.
        super().check()
        is_known = self.shared_weighting in (None, "sigmoid", "joint")
        self.require(is_known, "shared_weighting", "None, 'sigmoid' or 'joint'")
        self.require(is_number(self.shared_scale), "shared_scale", "a finite number")
        has_norms = any(place.startswith("shared_") for place in self.norms)
        if self.shared_intermediate:
            self.check_widths("shared_", "shared_intermediate", "hidden")
        elif self.shared_weighting or has_norms or self.num_shared > 1:
            raise ValueError(
                "num_shared, shared_weighting and the shared experts' norms need a "
                "shared_intermediate above 0"
            )

    def router_weights(self) -> list[Weight]:
        shape, dtype = (self.hidden, self.num_shared), self.router_dtype or self.param_dtype
        own = Weight("shared_router", shape, dtype, self.router_init)
        return super().router_weights() + ([own] if self.shared_weighting == "sigmoid" else [])

    def shared_expert_weights(self) -> list[Weight]:
        if not self.shared_intermediate:
            return []
        shape = self.num_shared, self.shared_intermediate, self.hidden
        return self.expert_weights("shared_", shape, self.use_shared_bias)

    def weigh_shared(self, arrays: Arrays, x: Array, joint_weights: Array) -> Array | None:
        """Their weights `[..., num_shared]`, or None if all are 1."""
        weights = joint_weights if self.num_joint else None
        if self.shared_weighting == "sigmoid":
            weights = sigmoid(self.logits(arrays, "shared_router", x))
        if self.shared_intermediate and self.shared_scale != 1:
            return scaled(self._or_ones(weights, x), self.shared_scale)
        return weights

    def run_shared(self, rank: Rank, x: Array, experts: Any, weights: Array | None) -> Array:
        """In a call of their own, which routes every token to all of them."""
        tokens = x, every_id(self.num_shared, x), self._or_ones(weights, x)
        function = self.shared_activation or self.activation
        return self.run_experts(rank, experts, tokens, self.num_shared, activation=function)

    def _or_ones(self, weights: Array | None, x: Array) -> Array:
        ones = jnp.ones_like(every_id(self.num_shared, x), jnp.float32)
        return ones if weights is None else weights
