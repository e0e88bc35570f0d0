"""Loads several layers' blocks into one stack, holding only one of them apart at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from huggingface_hub.utils import tqdm
from jax import Array, lax
from jax.sharding import NamedSharding

from jax_megamoe.checkpoints.block import StoredBlock
from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.state import Arrays
from jax_megamoe.runtime.bits import as_bits


def load_stack(
    blocks: Sequence[StoredBlock], load: Callable[[StoredBlock], tuple[MoEConfig, Arrays]]
) -> tuple[MoEConfig, Arrays]:
    stack: Arrays = {}
    for index, block in enumerate(tqdm(blocks, desc="Loading MoE layers", unit="layer")):
        config, arrays = load(block)
        if index == 0:
            stacked = replace(config, num_layers=len(blocks))
            stack = _empty_stack(stacked, arrays)
        # The wait keeps layers from piling up behind a busy device.
        stack = jax.block_until_ready(_with_layer(stack, arrays, index))
        block.checkpoint.release()
        del arrays
    return stacked, stack


def check_alike(first: StoredBlock, config: MoEConfig, block: StoredBlock, own: MoEConfig) -> None:
    """Raises unless `block`, whose config is `own`, can share a stack with `first`."""
    if differences := [
        f"{option} is {value!r} and {getattr(own, option)!r}"
        for option, value in vars(config).items()
        if value != getattr(own, option)
    ]:
        raise ValueError(
            f"layers {first.layer} and {block.layer} of {block.checkpoint.name} cannot share a "
            f"stack, since {', '.join(differences)}: load each run of like layers on its own"
        )


def _empty_stack(config: MoEConfig, layer: Arrays) -> Arrays:
    def zeros(array: Array, spec: jax.P) -> Array:
        sharding = config.mesh and NamedSharding(config.mesh, spec)
        return jnp.zeros((config.num_layers, *array.shape), array.dtype, device=sharding)

    with jax.set_mesh(config.mesh):
        return {key: zeros(layer[key], spec) for key, spec in config.specs().items()}


@partial(jax.jit, donate_argnums=0)
def _with_layer(stack: Arrays, layer: Arrays, index: int) -> Arrays:
    def update(whole: Array, part: Array) -> Array:
        bits = lax.dynamic_update_index_in_dim(as_bits(whole), as_bits(part), index, 0)
        return lax.bitcast_convert_type(bits, whole.dtype)

    return jax.tree.map(update, stack, layer)
