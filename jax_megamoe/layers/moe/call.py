"""Checks the arguments of a block's call."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_megamoe.layers.base import check_input
from jax_megamoe.layers.moe.config import MoEConfig
from jax_megamoe.layers.state import Arrays
from jax_megamoe.moe.checks import index_in_stack
from jax_megamoe.runtime.arguments import as_array, saturated


class Tokens(NamedTuple):
    """What a call has for each token: `[..., hidden]`, and integers and bools `[...]` or None."""

    x: Array
    token_ids: Array | None
    mask: Array | None


def checked_tokens(config: MoEConfig, x: Array, token_ids: Any, mask: Any) -> Tokens:
    check_input(x, "hidden", config.hidden)
    if not config.hash_vocab_size:
        token_ids = None
    elif token_ids is None:
        raise ValueError(
            f"this layer is hash-routed, so it needs token_ids of shape {x.shape[:-1]}"
        )
    else:
        token_ids = saturated(_one_for_each("token_ids", token_ids, x, "an integer", "integral"))
    if mask is not None:
        mask = _one_for_each("mask", mask, x, "a bool or integer", ("bool", "integral")) != 0
    return Tokens(x, token_ids, mask)


def checked_layer(config: MoEConfig, arrays: Arrays, layer: Any) -> Array | None:
    count = config.num_layers
    if layer is None:
        if any(weight.layered for weight in config.weights_in(arrays)):
            raise ValueError(f"this block is a stack of {count} layers: pass layer= to choose one")
        return None
    if count is None:
        raise ValueError("layer= needs a stacked block: pass num_layers, or load several layers")
    return index_in_stack(layer, count)


def _one_for_each(name: str, value: Any, x: Array, described: str, kinds: Any) -> Array:
    array = as_array(value)
    if not jnp.isdtype(array.dtype, kinds):
        raise TypeError(f"{name} must be {described} array; got {array.dtype}")
    if array.shape != x.shape[:-1]:
        raise ValueError(
            f"{name} has shape {array.shape}; x of shape {x.shape} needs {x.shape[:-1]}"
        )
    return array
