"""Takes a block's activations through its `jit`: the function as static, its arrays as operands."""

from dataclasses import replace
from typing import Any

from jax_megamoe.layers.moe.config import MoEConfig
from jax_megamoe.moe.callables import as_static, with_arguments

ACTIVATIONS = ("activation", "shared_activation")


def with_static_activations(config: MoEConfig) -> tuple[MoEConfig, dict[str, Any]]:
    """A config that equals another only while both compute the same, and its functions' arrays."""
    widths = {"activation": config.intermediate}
    if config.shared_intermediate and config.shared_activation not in (None, config.activation):
        widths["shared_activation"] = config.shared_intermediate
    ranks = config.num_ranks(config.tensor_axes)
    axis_env = None if config.mesh is None else list(config.mesh.shape.items())
    functions: dict[str, Any] = dict.fromkeys(ACTIVATIONS)
    arguments = {}
    for name, width in widths.items():
        function = getattr(config, name)
        functions[name], arguments[name] = as_static(
            function, config.gated, width // ranks, axis_env
        )
    return replace(config, **functions), arguments


def with_bound_activations(config: MoEConfig, arguments: dict[str, Any]) -> MoEConfig:
    """The inverse of `with_static_activations`."""
    bound: dict[str, Any] = {
        name: with_arguments(getattr(config, name), arrays) for name, arrays in arguments.items()
    }
    return replace(config, **bound)
