"""An MoE block's result: on a mesh, and on one rank."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jax_megamoe import Experts, mega_moe
from jax_megamoe.layers.base import check_input, own_part, run_on_ranks, shard_like, token_axes
from jax_megamoe.layers.moe.config import MoEConfig
from jax_megamoe.layers.moe.norm import normed
from jax_megamoe.layers.moe.router import Routing, apply_router, shared_ids
from jax_megamoe.layers.state import Arrays, fetch
from jax_megamoe.moe.experts import BIASES, MATRICES
from jax_megamoe.moe.formats import FLOATS
from jax_megamoe.runtime.axes import Axes


def experts_of(arrays: Mapping[str, Array], prefix: str = "") -> Any:
    """The routed `Experts` of a block's state; with `prefix="shared_"`, the shared or None."""
    fields = [fetch(arrays, prefix + name) for name in MATRICES + BIASES]
    return None if all(field is None for field in fields) else Experts(*fields)


def apply_moe(
    config: MoEConfig, arrays: Arrays, x: Array, token_ids: Array | None = None
) -> tuple[Array, Routing]:
    """The block's result for `x` of shape `[..., hidden]`, and its routing."""
    config.check_state(arrays)
    check_input(x, "hidden", config.hidden)
    token_ids = _as_token_ids(token_ids, x) if config.hash_vocab_size else None
    y, routing = _apply(config, arrays, x, token_ids)
    return y if config.mesh is None else shard_like(y, x, config.mesh), routing


@partial(jax.jit, static_argnums=0)
def _apply(
    config: MoEConfig, arrays: Arrays, x: Array, token_ids: Array | None
) -> tuple[Array, Routing]:
    if (mesh := config.mesh) is None:
        return _apply_on_rank(config, (), arrays, x, token_ids)

    other_axes = tuple(axis for axis in mesh.axis_names if axis not in config.axes)
    layout = token_axes(x, mesh, other_axes + config.axes)
    unsplit = tuple(axis for axis in config.axes if not any(axis in axes for axes in layout))
    if unsplit == config.axes and config.workspace is None:
        unsplit = ()  # every rank has every token, so one psum is all the communication needed
    tokens = PartitionSpec(*layout)
    return run_on_ranks(
        partial(_apply_on_rank, config, unsplit),
        mesh,
        (arrays, x, token_ids),
        (config.specs(), tokens, None if token_ids is None else tokens),
        tokens,
    )


def _apply_on_rank(
    config: MoEConfig, unsplit: Axes, arrays: Arrays, x: Array, token_ids: Array | None
) -> tuple[Array, Routing]:
    routing, shared_weights = apply_router(config, arrays, x, token_ids)
    experts, shared = experts_of(arrays), experts_of(arrays, "shared_")
    dtype = config.dtype or (x.dtype if config.quantize else jnp.result_type(x, experts.up))
    if not config.quantize and config.compute_dtype is None:
        experts, shared = jax.tree.map(partial(_cast, dtype=dtype), (experts, shared))
    x, together = x.astype(dtype), _shared_in_one_call(config)

    rows = _linear(arrays, "to_latent", normed(config, arrays, "routed_input", x))
    run = partial(_run_experts, config, unsplit, experts)
    ids, weights = routing.topk_ids, routing.topk_weights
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
        y += _run_shared(config, arrays, shared, x, shared_ids(config, ids), shared_weights)
    return normed(config, arrays, "output", _biased(arrays, "output_bias", y)), routing


def _shared_in_one_call(config: MoEConfig) -> bool:
    """Whether shared and routed experts have the same input and activation, and one sum."""
    own_norms = set(config.norms) - {"router", "output"}
    own_activation = config.shared_activation not in (None, config.activation)
    return not (own_norms or own_activation or config.latent or config.weigh_inputs)


def _run_experts(
    config: MoEConfig,
    unsplit: Axes,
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
        compute_dtype=config.compute_dtype,
        axis_name=config.split,
        num_experts=config.num_experts,
        workspace=config.workspace,
        implementation=config.implementation,
    )
    if not unsplit:
        return y
    y = lax.all_gather(y, unsplit, tiled=True, to="invarying")
    return y[: x.size // x.shape[-1]].reshape(x.shape)


def _run_shared(
    config: MoEConfig, arrays: Arrays, shared: Experts, x: Array, ids: Array, weights: Array | None
) -> Array:
    """The shared experts in a call of their own, which routes every token to all of them."""
    y = mega_moe(
        normed(config, arrays, "shared_input", x),
        ids,
        jnp.ones_like(ids, jnp.float32) if weights is None else weights,
        shared,
        activation=config.shared_activation or config.activation,
        compute_dtype=config.compute_dtype,
        implementation=config.implementation,
    )
    return normed(config, arrays, "shared_output", y)


def _linear(arrays: Arrays, name: str, x: Array) -> Array:
    """`x` through the projection called `name`, if the block has it."""
    if name not in arrays:
        return x
    y = jnp.matmul(x, arrays[name].astype(x.dtype), precision=lax.Precision.HIGHEST)
    return _biased(arrays, f"{name}_bias", y)


def _biased(arrays: Arrays, name: str, x: Array) -> Array:
    return x + lax.broadcast_to_rank(arrays[name].astype(x.dtype), x.ndim) if name in arrays else x


def _cast(weight: Array, dtype: DTypeLike) -> Array:
    """Float32 rows take narrower weights as they are, so those need no widened copy."""
    return (
        weight
        if jnp.dtype(dtype) == jnp.float32 and weight.dtype in FLOATS
        else weight.astype(dtype)
    )


def _own_rows(array: Array, axes: Axes, fill: int) -> Array:
    """This rank's share of tokens that all ranks along `axes` hold, padded to an even split."""
    rows = array.reshape(-1, array.shape[-1])
    padding = -len(rows) % lax.axis_size(axes)
    return own_part(jnp.pad(rows, ((0, padding), (0, 0)), constant_values=fill), axes)


def _as_token_ids(token_ids: Array | None, x: Array) -> Array:
    if token_ids is None:
        raise ValueError(
            f"this layer is hash-routed, so it needs token_ids of shape {x.shape[:-1]}"
        )
    token_ids = jnp.asarray(token_ids)
    if not jnp.issubdtype(token_ids.dtype, jnp.integer):
        raise TypeError(f"token_ids must be an integer array; got {token_ids.dtype}")
    if token_ids.shape != x.shape[:-1]:
        raise ValueError(
            f"token_ids has shape {token_ids.shape}; x of shape {x.shape} needs {x.shape[:-1]}"
        )
    return token_ids
