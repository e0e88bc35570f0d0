"""A stacked block's arrays, filled one layer at a time so that no layer is held twice."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.state import Arrays
from jax_megamoe.runtime.bits import as_bits, picked


class Stack:
    def __init__(self, config: MoEConfig) -> None:
        self.config = config
        self._stacks: Arrays = {}
        self._apart: dict[str, list[Array]] = {}

    def put(self, index: int, layer: Arrays) -> None:
        """Takes over `layer`. Layers must come in order."""
        stacks = self._stacks
        for key in self.config.specs():
            if _cannot_update_in_place(layer[key]):
                self._apart.setdefault(key, []).append(layer.pop(key))
            elif key not in stacks:
                shape = (self.config.num_layers, *layer[key].shape)
                with jax.set_mesh(self.config.mesh):
                    stacks[key] = jnp.zeros(shape, layer[key].dtype, device=self._sharding(key))
            elif stacks[key].dtype != layer[key].dtype:  # floats, of which some layers' are wider
                stacks[key], layer[key] = (each[key].astype("float32") for each in (stacks, layer))
        # The wait keeps layers from piling up behind a busy device.
        self._stacks = jax.block_until_ready(_updated(stacks, layer, index))

    def finished(self) -> Arrays:
        for key in list(self._apart):
            join = jax.jit(_joined, out_shardings=self._sharding(key))
            with jax.set_mesh(self.config.mesh):
                self._stacks[key] = join(self._apart.pop(key)).block_until_ready()
        return self._stacks

    def _sharding(self, key: str) -> NamedSharding | None:
        mesh = self.config.mesh
        return None if mesh is None else NamedSharding(mesh, self.config.specs()[key])


def _cannot_update_in_place(array: Array) -> bool:
    """XLA:CPU would rewrite a whole stack of 4-bit codes for each layer."""
    is_on_cpu = all(device.platform == "cpu" for device in array.devices())
    return is_on_cpu and jax.dtypes.itemsize_bits(array.dtype) < 8


def _joined(layers: list[Array]) -> Array:
    return lax.bitcast_convert_type(jnp.stack([*map(as_bits, layers)]), layers[0].dtype)


@partial(jax.jit, donate_argnums=0)
def _updated(stacks: Arrays, layer: Arrays, index: int) -> Arrays:
    def update(whole: Array, part: Array) -> Array:
        return picked(
            whole, lambda bits: lax.dynamic_update_index_in_dim(bits, as_bits(part), index, 0)
        )

    return jax.tree.map(update, stacks, layer)
