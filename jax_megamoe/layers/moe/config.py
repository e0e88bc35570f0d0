"""`MoEConfig`: the options and the state of all the parts, and the pass that calls them."""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jax import Array

from jax_megamoe.layers.base import frozen
from jax_megamoe.layers.moe.experts import experts_of
from jax_megamoe.layers.moe.moving import moved
from jax_megamoe.layers.moe.norms import Norms
from jax_megamoe.layers.moe.origin import Origin
from jax_megamoe.layers.moe.part import Rank
from jax_megamoe.layers.moe.places import PLACED, Places
from jax_megamoe.layers.moe.projections import Projections, projected
from jax_megamoe.layers.moe.router import Router, Routing, Tokens
from jax_megamoe.layers.moe.shared import SharedExperts
from jax_megamoe.layers.state import Arrays, Unbox, Weight
from jax_megamoe.runtime.repeatable import rounded


@frozen
class MoEConfig(SharedExperts, Places, Projections, Router, Norms):
    """Everything about an MoE block but its arrays."""

    origin: Origin = Origin()  # What `from_pretrained` read, for the checks of a save.

    def check(self) -> None:
        super().check()
        replace(self, num_places=None).check_kernels()
        for prefix in ("", "shared_"):
            names = [prefix + name for name in self.matrices]
            if len({self.format_of(name) is None for name in names}) > 1:
                raise ValueError(f"quantize must name all of {names} or none; got {self.quantize}")

    def weights(self) -> list[Weight]:
        weights = self.router_weights() + self.in_places(self.routed_weights())
        weights += self.shared_expert_weights() + self.outer_weights()
        weights += self.in_places(self.adapter_weights()) + self.plan_weights()
        return [w.in_layers(self.num_layers) for w in weights] if self.num_layers else weights

    def outer_weights(self) -> list[Weight]:
        """What lies around the experts."""
        return self.projection_weights() + self.norm_weights()

    def draw(self, weight: Weight, key: Array, unbox: Unbox) -> Arrays:
        """A placed layer starts as the model that the same seed gives one that is not."""
        if not self.num_places or not weight.name.startswith(PLACED):
            return super().draw(weight, key, unbox)
        layers, count = weight.shape[: weight.layered], self.num_experts
        in_order = replace(weight, shape=(*layers, count, *weight.shape[len(layers) + 1 :]))
        arrays = super().draw(in_order, key, unbox)
        plans = self.first_plan(count), self.first_plan(self.num_places)
        return {key: moved(self, arrays[key], spec, *plans) for key, spec in weight.specs.items()}

    def forward(self, rank: Rank, tokens: Tokens) -> tuple[Array, Routing]:
        """The pass on one rank. A norm or a projection that is absent leaves its input as it is."""
        arrays, together = rank.arrays, self._shared_in_one_call()
        norm = partial(self.normed, arrays)
        project = partial(projected, arrays, implementation=self.implementation)
        # Not zeros, where an activation may have no finite slope. Shared experts see these tokens.
        x = tokens.unless_padding(tokens.x, 1)

        routing, joint_weights = self.route(arrays, x, tokens, rank.layer)
        shared_weights = self.weigh_shared(arrays, x, joint_weights)

        x = x.astype(self.dtype or (x.dtype if self.quantize else jnp.result_type(x, arrays["up"])))
        shared = self.ready(experts_of(arrays, "shared_"), x, rank.layer), shared_weights
        rows = project("to_latent", norm("routed_input", x))
        y = self.run_routed(rank, rows, routing, *(shared if together else ()))
        y = self.add_identity_experts(y, rows, routing)
        y = norm("routed_output", project("from_latent", y))
        if self.shared_intermediate and not together:
            of_shared = self.run_shared(rank, norm("shared_input", x), *shared)
            y = rounded(y + norm("shared_output", of_shared))
        return tokens.unless_padding(norm("output", project("output", y))), routing

    def _shared_in_one_call(self) -> bool:
        """Whether shared and routed experts have the same input and activation, and one sum."""
        own_norms = set(self.norms) - {"router", "output"}
        return not (own_norms or self.has_own_activation or self.latent or self.weigh_inputs)
