"""An MoE block's result: on a mesh, and on one rank."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jax_megamoe import Experts, mega_moe
from jax_megamoe.layers.mesh import own_part, run_on_ranks, shard_like, token_axes
from jax_megamoe.layers.moe.activations import with_bound_activations, with_static_activations
from jax_megamoe.layers.moe.call import Tokens, checked_layer, checked_tokens
from jax_megamoe.layers.moe.config import MoEConfig
from jax_megamoe.layers.moe.experts import for_call, lora_of, of_layer
from jax_megamoe.layers.moe.norm import normed
from jax_megamoe.layers.moe.router import Routing, apply_router, shared_ids
from jax_megamoe.layers.state import Arrays
from jax_megamoe.moe.experts import is_stacked
from jax_megamoe.runtime import tuning
from jax_megamoe.runtime.axes import Axes, are_mesh_axes, count_ranks


def apply_moe(
    config: MoEConfig,
    arrays: Arrays,
    x: Array,
    token_ids: Array | None = None,
    *,
    layer: Any = None,
    mask: Array | None = None,
) -> tuple[Array, Routing]:
    """The block's result for `x` of shape `[..., hidden]`, and its routing."""
    config = config.without_initializers()
    if config.mesh is not None and are_mesh_axes(config.mesh.axis_names):
        config = replace(config, mesh=None, axis_name=config.split)  # in the caller's shard_map
    if config.mesh is None:
        count_ranks(config.tensor_axes, "tensor_axis")
        count_ranks(config.fsdp_axes, "fsdp_axis")
    config.check_state(arrays)
    tokens = checked_tokens(config, x, token_ids, mask)
    config, arguments = with_static_activations(config)
    layer = checked_layer(config, arrays, layer)
    y, routing = _apply(config, tuning.current(), arrays, arguments, tokens, layer)
    return y if config.mesh is None else shard_like(y, x, config.mesh), routing


@partial(jax.jit, static_argnums=(0, 1))
def _apply(
    config: MoEConfig,
    settings: tuning.Tuning,
    arrays: Arrays,
    arguments: dict[str, Any],
    tokens: Tokens,
    layer: Array | None,
) -> tuple[Array, Routing]:
    """The ops read `settings` for themselves. It is here so that a change is traced anew."""
    if (mesh := config.mesh) is None:
        return _apply_on_rank(config, (), arrays, arguments, tokens, layer)

    data_axes = tuple(a for a in mesh.axis_names if a not in config.axes + config.tensor_axes)
    layout = [
        tuple(axis for axis in axes if axis not in config.tensor_axes)
        for axes in token_axes(tokens.x, mesh, data_axes + config.axes)
    ]
    unsplit = tuple(axis for axis in config.axes if not any(axis in axes for axes in layout))
    if unsplit == config.axes and config.workspace is None:
        unsplit = ()  # every rank has every token, so one psum is all the communication needed
    by_token = PartitionSpec(*layout)
    specs = (
        {key: spec for weight in config.weights_in(arrays) for key, spec in weight.specs.items()},
        jax.tree.map(lambda _: PartitionSpec(), arguments),
        jax.tree.map(lambda _: by_token, tokens),
        None if layer is None else PartitionSpec(),
    )
    on_rank = partial(_apply_on_rank, config, unsplit)
    return run_on_ranks(on_rank, mesh, (arrays, arguments, tokens, layer), specs, by_token)


def _apply_on_rank(
    config: MoEConfig,
    unsplit: Axes,
    arrays: Arrays,
    arguments: dict[str, Any],
    tokens: Tokens,
    layer: Array | None,
) -> tuple[Array, Routing]:
    def unless_padding(array: Array, fill: int = 0) -> Array:
        return array if tokens.mask is None else jnp.where(tokens.mask[..., None], array, fill)

    config = with_bound_activations(config, arguments)
    # Not zeros, where an activation may have no finite slope. Shared experts see these tokens.
    arrays, x = of_layer(config, arrays, layer), unless_padding(tokens.x, 1)
    (ids, weights, logits), shared_weights = apply_router(config, arrays, x, tokens.token_ids)
    routing = Routing(unless_padding(ids, -1), unless_padding(weights), unless_padding(logits))
    y = _through_experts(config, unsplit, arrays, x, routing, shared_weights, layer)
    y = normed(config, arrays, "output", _biased(arrays, "output_bias", y))
    return unless_padding(y), routing


def _through_experts(
    config: MoEConfig,
    unsplit: Axes,
    arrays: Arrays,
    x: Array,
    routing: Routing,
    shared_weights: Array | None,
    layer: Array | None,
) -> Array:
    dtype = config.dtype or (x.dtype if config.quantize else jnp.result_type(x, arrays["up"]))
    x, together = x.astype(dtype), _shared_in_one_call(config)
    experts, shared = for_call(config, arrays, x, layer)

    rows = _linear(arrays, "to_latent", normed(config, arrays, "routed_input", x))
    run = partial(_run_experts, config, unsplit, arrays, layer, experts)
    ids, weights, _ = routing
    if config.weigh_inputs:  # each slot becomes a token of its own
        slots = (rows[..., None, :].astype(jnp.float32) * weights[..., None]).astype(dtype)
        y = run(slots, ids[..., None], jnp.ones_like(weights[..., None])).sum(axis=-2)
    elif together:
        y = run(rows, ids, weights, shared, shared_weights)
    else:
        y = run(rows, ids, weights)
    if config.identity_experts:  # mega_moe has skipped their ids
        kept = jnp.where(ids >= config.num_experts, weights, 0).sum(axis=-1, keepdims=True)
        y += (rows.astype(jnp.float32) * kept).astype(dtype)
    y = normed(config, arrays, "routed_output", _linear(arrays, "from_latent", y))

    if shared is not None and not together:
        y += _run_shared(config, arrays, layer, shared, x, shared_ids(config, ids), shared_weights)
    return y


def _shared_in_one_call(config: MoEConfig) -> bool:
    """Whether shared and routed experts have the same input and activation, and one sum."""
    own_norms = set(config.norms) - {"router", "output"}
    own_activation = config.shared_activation not in (None, config.activation)
    return not (own_norms or own_activation or config.latent or config.weigh_inputs)


def _run_experts(
    config: MoEConfig,
    unsplit: Axes,
    arrays: Arrays,
    layer: Array | None,
    experts: Experts,
    x: Array,
    topk_ids: Array,
    topk_weights: Array,
    shared: Experts | None = None,
    shared_weights: Array | None = None,
) -> Array:
    def own(array: Array, fill: int = 0) -> Array:
        return _own_rows(array, unsplit, fill) if unsplit else array

    y = mega_moe(
        own(x),
        own(topk_ids, -1),  # so that the padding is skipped
        own(topk_weights),
        experts,
        shared=shared,
        shared_weights=None if shared_weights is None else own(shared_weights),
        activation=config.activation,
        lora=lora_of(config, arrays),
        axis_name=config.split,
        num_experts=config.num_experts,
        workspace=config.workspace,
        **_options(config, experts, layer),
    )
    if not unsplit:
        return y
    y = lax.all_gather(y, unsplit, tiled=True, to="invarying")
    return y[: x.size // x.shape[-1]].reshape(x.shape)


def _run_shared(
    config: MoEConfig,
    arrays: Arrays,
    layer: Array | None,
    shared: Experts,
    x: Array,
    ids: Array,
    weights: Array | None,
) -> Array:
    """The shared experts in a call of their own, which routes every token to all of them."""
    y = mega_moe(
        normed(config, arrays, "shared_input", x),
        ids,
        jnp.ones_like(ids, jnp.float32) if weights is None else weights,
        shared,
        activation=config.shared_activation or config.activation,
        num_experts=config.num_shared,
        **_options(config, shared, layer),
    )
    return normed(config, arrays, "shared_output", y)


def _options(config: MoEConfig, experts: Experts, layer: Array | None) -> dict[str, Any]:
    """What routed and shared experts both pass to `mega_moe`."""
    return dict(
        layer=layer if is_stacked(experts) else None,
        compute_dtype=config.compute_dtype,
        tensor_axis=config.tensor_axes,
        implementation=config.implementation,
    )


def _linear(arrays: Arrays, name: str, x: Array) -> Array:
    """`x` through the projection called `name`, if the block has it."""
    if name not in arrays:
        return x
    y = jnp.matmul(x, arrays[name].astype(x.dtype), precision=lax.Precision.HIGHEST)
    return _biased(arrays, f"{name}_bias", y)


def _biased(arrays: Arrays, name: str, x: Array) -> Array:
    return x + lax.broadcast_to_rank(arrays[name].astype(x.dtype), x.ndim) if name in arrays else x


def _own_rows(array: Array, axes: Axes, fill: int) -> Array:
    """This rank's share of tokens that all ranks along `axes` hold, padded to an even split."""
    rows = array.reshape(-1, array.shape[-1])
    padding = -len(rows) % lax.axis_size(axes)
    return own_part(jnp.pad(rows, ((0, padding), (0, 0)), constant_values=fill), axes)
