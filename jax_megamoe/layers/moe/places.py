"""The places in which the routed experts lie, where that is not the model's order."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_megamoe.layers.base import LayerConfig, frozen
from jax_megamoe.layers.moe.routed import RoutedExperts
from jax_megamoe.layers.state import Arrays, Weight
from jax_megamoe.moe.placement import check_complete
from jax_megamoe.quant.constant import constant

PLACED = "placed_"
"""Starts the keys of what lies in places, so that no reader takes it for the model's order."""

_EXACT_IN_BFLOAT16 = 256
_NOT_TRAINED = (
    "the experts and adapters of a placed layer cannot be trained, since copies would drift apart "
    "and an optimiser's state would not follow a new placement: call place(None) first, or leave "
    "them out of the gradient"
)


@frozen
class Places(RoutedExperts):
    """The plan is a constant, and states are often split by kind. So each kind of parameter that
    lies in places has an echo of the plan, and a place about which they disagree holds no expert.
    """

    num_places: int | None = None  # The length of the placement. None is the model's order.

    def check(self) -> None:
        super().check()
        self.check_sizes("num_places")
        if self.num_places:
            enough = f"at least num_experts={self.num_experts}"
            self.require(self.num_places >= self.num_experts, "num_places", enough)
            self.check_split("num_places", "axis_name")

    def check_keys(self, keys: Collection[str]) -> None:
        if not (spare := set(keys) - set(self.specs())):
            return
        other = replace(self, num_places=None if self.num_places else self.num_experts)
        if found := sorted(spare & set(other.specs())):
            raise ValueError(
                f"the state holds {found[0]!r}, which a layer with num_places={self.num_places} "
                "would ignore: load the state into a layer with the num_places that it came from, "
                "and then call place"
            )
        in_order = replace(self, num_places=None)
        LayerConfig.check_keys(in_order, {key.removeprefix(PLACED) for key in spare})

    def moving_weights(self) -> list[Weight]:
        """All that an expert takes with it, as in one layer that is not placed."""
        return self.routed_weights() + self.adapter_weights()

    def in_places(self, weights: list[Weight]) -> list[Weight]:
        """Some of the `moving_weights`, as this layer holds them."""
        if not (count := self.num_places):
            return weights
        return [replace(w, name=PLACED + w.name, shape=(count, *w.shape[1:])) for w in weights]

    def plan_weights(self) -> list[Weight]:
        """The placement, and then its echoes."""
        if not self.num_places:
            return []
        shape, init = (self.num_places,), partial(_initial, self.num_experts)
        kinds = sorted({weight.adapter for weight in self.moving_weights() if weight.trainable})
        names = {adapter: "lora_placement" if adapter else "param_placement" for adapter in kinds}
        echoes = [Weight(names[kind], shape, jnp.float32, init, adapter=kind) for kind in kinds]
        return [Weight("placement", shape, jnp.int32, init, trainable=False), *echoes]

    def first_plan(self, places: int) -> np.ndarray:
        """`[places]` for each layer. Each rank keeps its experts, and has copies of those alone."""
        plan = _first_plan(self.num_experts, places)
        return np.tile(plan, (self.num_layers, 1)) if self.num_layers else plan

    def plan_entries(self, plan: Any) -> Arrays:
        """The part of the state that holds this placement."""
        entries: Arrays = {}
        for weight in self.plan_weights():
            weight = weight.in_layers(self.num_layers) if self.num_layers else weight
            entries |= weight.entries(_as_held(plan, weight.dtype), self.mesh)
        return entries

    def as_run(self, arrays: Arrays) -> Arrays:
        """A placed state under the usual keys. Its "placement" has -1 for a disputed place."""
        if not self.num_places:
            return arrays
        others = dict(arrays)
        plan, *echoes = (others.pop(weight.name) for weight in self.plan_weights())
        for echo in constant(echoes, _NOT_TRAINED):
            plan = jnp.where(echo == _as_held(plan, echo.dtype), plan, -1)
        keys = [key for weight in self.moving_weights() for key in weight.keys]
        placed = constant({key: others.pop(PLACED + key) for key in keys}, _NOT_TRAINED)
        return others | placed | {"placement": plan}

    def checked_plan(self, arrays: Arrays) -> Any:
        """The state's placement, or None. Unless that is traced, it must have every expert."""
        plan = self.as_run(arrays).get("placement")
        if plan is None or isinstance(plan, jax.core.Tracer):
            return plan
        if (np.asarray(plan) == -1).any():
            raise ValueError(
                "the layer's parameters were placed by another plan than its 'placement': save and "
                "restore a placed layer's state whole, or its parts after place(None)"
            )
        for of_layer in np.atleast_2d(plan):
            check_complete(of_layer, self.num_experts)
        return np.asarray(plan)


def _first_plan(num_experts: int, num_places: int) -> np.ndarray:
    return (np.arange(num_places) * num_experts // num_places).astype(np.int32)


def _initial(num_experts: int, key: Array, shape: tuple[int], dtype: Any) -> Array:
    return _as_held(_first_plan(num_experts, *shape), dtype)


def _as_held(plan: Any, dtype: Any) -> Array:
    """An echo survives a cast of all the parameters."""
    return jnp.asarray(plan if dtype == jnp.int32 else plan % _EXACT_IN_BFLOAT16, dtype)
