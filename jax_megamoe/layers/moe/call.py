"""A block's call: checks it, compiles it, and brings `forward` to each rank."""

from dataclasses import replace
from functools import partial
from typing import Any

from jax import Array, P

from jax_megamoe.layers.mesh import run_on_ranks, shard_like, token_axes, varying_where_reduced
from jax_megamoe.layers.moe.config import MoEConfig
from jax_megamoe.layers.moe.part import Rank
from jax_megamoe.layers.moe.places import PLACED
from jax_megamoe.layers.moe.router import Routing, Tokens
from jax_megamoe.layers.state import Arrays
from jax_megamoe.moe.callables import as_static, with_arguments
from jax_megamoe.moe.experts import BIASES, MATRICES
from jax_megamoe.runtime.arguments import at_layer, index_in_stack
from jax_megamoe.runtime.axes import Axes, are_mesh_axes


def apply_moe(
    config: MoEConfig,
    arrays: Arrays,
    x: Array,
    token_ids: Array | None = None,
    *,
    layer: Any = None,
    mask: Array | None = None,
    topk_ids: Array | None = None,
) -> tuple[Array, Routing]:
    """The block's result for `x` of shape `[..., hidden]`, and its routing."""
    if config.mesh is not None and are_mesh_axes(config.mesh.axis_names):
        config = replace(config, mesh=None, axis_name=config.split)  # in the caller's shard_map
    config.check_state(arrays)
    tokens = config.checked_tokens(x, token_ids, mask, topk_ids)
    config, arguments = _with_static_activations(config)
    layer = _checked_layer(config, arrays, layer)
    y, routing = config.compiled(_on_mesh, arrays, arguments, tokens, layer)
    return y if config.mesh is None else shard_like(y, x, config.mesh), routing


def _checked_layer(config: MoEConfig, arrays: Arrays, layer: Any) -> Array | None:
    count = config.num_layers
    if layer is None:
        if any(weight.layered for weight in config.weights_in(arrays)):
            raise ValueError(f"this block is a stack of {count} layers: pass layer= to choose one")
        return None
    if count is None:
        raise ValueError("layer= needs a stacked block: pass num_layers, or load several layers")
    return index_in_stack(layer, count)


def _with_static_activations(config: MoEConfig) -> tuple[MoEConfig, dict[str, Any]]:
    """A config that equals another only while both compute the same, and its functions' arrays."""
    widths = {"activation": config.intermediate}
    if config.has_own_activation:
        widths["shared_activation"] = config.shared_intermediate
    ranks = config.num_ranks(config.splits["tensor_axis"])
    axis_env = None if config.mesh is None else list(config.mesh.shape.items())
    functions: dict[str, Any] = {"shared_activation": None}
    arguments = {}
    for name, width in widths.items():
        static = as_static(getattr(config, name), config.gated, width // ranks, axis_env)
        functions[name], arguments[name] = static
    return replace(config, **functions), arguments


def _on_mesh(config: MoEConfig, arrays: Arrays, arguments: Any, tokens: Tokens, layer: Any) -> Any:
    if (mesh := config.mesh) is None:
        return _on_rank(config, (), arrays, arguments, tokens, layer)
    data_axes = [a for a in mesh.axis_names if a not in config.axes + config.splits["tensor_axis"]]
    by_token = token_axes(tokens.x, mesh, (*data_axes, *config.axes))
    split = sum(by_token, ())
    on_rank = partial(_on_rank, config, _axes_to_share_out(config, tokens.x, split))
    state = {key: spec for w in config.weights_in(arrays) for key, spec in w.specs.items()}
    operands, specs = (arrays, arguments, tokens, layer), (state, P(), P(*by_token), P())
    return run_on_ranks(on_rank, mesh, operands, specs, P(*by_token), split)


def _axes_to_share_out(config: MoEConfig, x: Array, split: Axes) -> Axes:
    """Of the experts' axes along which ranks have the same tokens, those that each take a share.

    Along the others one `psum` is all the communication needed. That is less where no token has to
    travel at all, and where a share would be mostly padding. A workspace always needs shares.
    """
    same = tuple(axis for axis in config.axes if axis not in split)
    if same != config.axes and x.size // config.hidden >= config.num_ranks(split + same):
        return same
    return tuple(axis for axis in same if axis in getattr(config.workspace, "axes", ()))


def _on_rank(
    config: MoEConfig, unsplit: Axes, arrays: Arrays, arguments: Any, tokens: Tokens, layer: Any
) -> tuple[Array, Routing]:
    arrays, arguments = varying_where_reduced((arrays, arguments))
    weights = config.weights_in(arrays)
    stacks = [weight for weight in weights if weight.layered and weight.name != "router"]
    for prefix in ("", PLACED, "shared_"):
        names = [prefix + name for name in MATRICES + BIASES]
        if all(w.layered for w in weights if w.name in names):  # or else a scan has sliced some
            stacks = [weight for weight in stacks if weight.name not in names]
    arrays = arrays | at_layer({key: arrays[key] for w in stacks for key in w.keys}, layer)
    bound: Any = {name: with_arguments(getattr(config, name), a) for name, a in arguments.items()}
    return replace(config, **bound).forward(Rank(config.as_run(arrays), layer, unsplit), tokens)
