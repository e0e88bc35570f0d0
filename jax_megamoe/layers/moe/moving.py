"""Moves a block's experts from one placement to another. No rank ever holds them all."""

import itertools
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.sharding import NamedSharding

from jax_megamoe.layers.mesh import bound_ranks, put_like, run_on_ranks
from jax_megamoe.layers.moe.places import PLACED, Places
from jax_megamoe.layers.state import Arrays, Weight
from jax_megamoe.moe.placement import check_complete
from jax_megamoe.runtime.axes import Axes, as_axes
from jax_megamoe.runtime.bits import picked

Config = TypeVar("Config", bound=Places)


def placed_again(config: Config, arrays: Arrays, placement: Any) -> tuple[Config, Arrays]:
    """The same model, with its experts in those places, or with None in the model's order."""
    plan = None if placement is None else _checked_placement(config, placement)
    new = replace(config, num_places=None if plan is None else plan.shape[-1])
    new.check()
    # A plan of a new length is carried out twice, which compiles all that later plans will need.
    plans = [plan] * (2 if new.num_places not in (None, config.num_places) else 1)
    entries = _with_plans(config, arrays, config.moving_weights(), plans)
    if plan is not None:
        entries = {PLACED + key: array for key, array in entries.items()} | new.plan_entries(plan)
    arrays = arrays | {key: put_like(array, arrays.get(key)) for key, array in entries.items()}
    new.checked_plan(arrays)
    return new, {key: arrays[key] for key in new.specs()}


def in_model_order(config: Places, arrays: Arrays, weights: list[Weight]) -> Arrays:
    """The entries of some of the `moving_weights`, as a layer that is not placed has them."""
    return _with_plans(config, arrays, weights, [None]) if config.num_places else arrays


def moved(config: Places, array: Array, spec: P, old: Any, new: Any) -> Array:
    """An entry that lies by the plan `old`, by the plan `new`. Both have any axis of layers."""
    if bound_ranks(config.state_axes):
        return _moved_on_rank(config.axes, array, old, new)
    sharding = getattr(array, "sharding", None)  # A caller may have sharded it otherwise.
    if not isinstance(sharding, NamedSharding):
        sharding = NamedSharding(config.mesh, spec) if config.mesh else jax.typeof(array).sharding
    return put_like(_moved_on_mesh(sharding, array, old, new), array)


def _with_plans(config: Places, arrays: Arrays, weights: list[Weight], plans: list) -> Arrays:
    """Their entries, under the usual keys, after each of these plans in turn."""
    _check_whole(config, arrays)
    in_order, layers = config.first_plan(config.num_experts), config.num_layers
    plans = [in_order if plan is None else plan for plan in (config.checked_plan(arrays), *plans)]
    weights = [weight.in_layers(layers) for weight in weights] if layers else weights
    specs = {key: spec for weight in weights for key, spec in weight.specs.items()}
    arrays = dict(config.as_run(arrays))
    for key, (old, new) in itertools.product(specs, itertools.pairwise(plans)):
        arrays[key] = moved(config, arrays[key], specs[key], old, new)
    return {key: arrays[key] for key in specs}


@partial(jax.jit, static_argnums=0)
def _moved_on_mesh(sharding: Any, array: Array, old: Array, new: Array) -> Array:
    spec, mesh = sharding.spec, sharding.mesh
    if not any(spec):
        return _moved_on_rank((), array, old, new)
    *by_layer, by_expert = (*spec, None)[: old.ndim]
    on_rank, plan_spec = partial(_moved_on_rank, as_axes(by_expert)), P(*by_layer)
    return run_on_ranks(on_rank, mesh, (array, old, new), (spec, plan_spec, plan_spec), spec)


def _moved_on_rank(axes: Axes, array: Array, old: Array, new: Array) -> Array:
    """The ranks trade their experts for a stripe of every expert, reorder those, and trade back.

    So a rank sends twice what it holds, whatever the plans are, and they need not be static.
    """

    def of_layer(bits: Array, old: Array, new: Array) -> Array:
        rows = bits.reshape(len(bits), -1).astype(f"uint{8 * bits.dtype.itemsize}")
        width = rows.shape[1]
        if axes:
            rows = jnp.pad(rows, ((0, 0), (0, -width % lax.axis_size(axes))))
            rows = lax.all_to_all(rows, axes, 1, 0, tiled=True)
        places = jnp.arange(len(old), dtype=jnp.int32)[None]
        sources = jnp.where(new[:, None] == old[None], places, len(old)).min(axis=1)
        rows = rows.at[sources].get(mode="fill")  # An expert with no place is all ones: NaN.
        if axes:
            rows = lax.all_to_all(rows, axes, 0, 1, tiled=True)
        return rows[:, :width].astype(bits.dtype).reshape(-1, *bits.shape[1:])

    if old.ndim == 1:
        return picked(array, lambda bits: of_layer(bits, old, new))
    return picked(array, lambda bits: lax.map(lambda each: of_layer(*each), (bits, old, new)))


def _check_whole(config: Places, arrays: Arrays) -> None:
    config.as_seen_here().check_state(arrays)
    if config.num_layers and not all(weight.layered for weight in config.weights_in(arrays)):
        raise ValueError("the experts of a stack cannot be moved where a scan has sliced its state")


def _checked_placement(config: Places, placement: Any) -> np.ndarray:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(placement)):
        raise TypeError("placement is traced, so it cannot be checked: call place outside jit")
    plan, layers = np.asarray(placement), (config.num_layers,) if config.num_layers else ()
    if not jnp.issubdtype(plan.dtype, jnp.integer):
        raise TypeError(f"placement must be integers; got {plan.dtype}")
    if not plan.ndim or plan.shape[:-1] not in ((), layers):
        of_stack = f" or [{config.num_layers}, places]" if layers else ""
        raise ValueError(f"placement must have shape [places]{of_stack}; got {plan.shape}")
    for of_layer in np.atleast_2d(plan):
        check_complete(of_layer, config.num_experts)
    return np.broadcast_to(plan, (*layers, plan.shape[-1])).astype(np.int32)
