"""Takes one layer's weights into another's formats, dtypes and devices: a trainer's to a server."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding

from jax_megamoe.layers.base import LayerConfig
from jax_megamoe.layers.state import Arrays, Weight, fetch
from jax_megamoe.quant import Format, dequantize, is_quantized, quantize_as

Adapter = tuple[Array, Array, float]
"""`a`, `b` and the scale of their product."""


def updated(
    config: LayerConfig,
    arrays: Arrays,
    source: LayerConfig,
    theirs: Arrays,
    merged: Mapping[str, Adapter] | None = None,
) -> Arrays:
    """A state for `config` with the weights of `source`. Each entry lies as that of `arrays` does.

    Args:
        merged: adapters to add to the source's matrices, by their names.
    """
    check_untraced(arrays, theirs)
    sources = _matched(config, source, theirs)
    entries: Arrays = {}
    with jax.set_mesh(None):
        for weight in config.weights():
            old, adapter = sources[weight.name], (merged or {}).get(weight.name)
            value, dtype = fetch(theirs, old.name), arrays[weight.keys[0]].dtype
            if adapter or old.format != weight.format or theirs[old.keys[0]].dtype != dtype:
                # On the trainer's devices, since a server may have no room for floats.
                operands = jax.tree.map(_on_auto_axes, (value, adapter))
                flipped = old.transposed != weight.transposed
                value = _converted(*operands, weight.format, dtype, flipped, weight.layered)
            entries |= {key: _copy_like(a, arrays[key]) for key, a in weight.entries(value).items()}
    return entries


def check_untraced(*states: Arrays) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(states)):
        raise TypeError("update_from moves arrays between devices: call it outside jit")


def _matched(config: LayerConfig, source: LayerConfig, theirs: Arrays) -> dict[str, Weight]:
    """The source's weights by name. Raises unless they and the layer's differ only in format."""
    ours, sources = ({weight.name: weight for weight in c.weights()} for c in (config, source))
    if odd := sorted(ours.keys() ^ sources.keys()):
        raise ValueError(
            f"only {'this layer' if odd[0] in ours else 'the source'} has {odd[0]!r}: make both "
            "layers with the same options, apart from formats, dtypes and sharding"
        )
    source.as_seen_here().check_state(theirs)
    for name, weight in ours.items():
        shape = theirs[sources[name].keys[0]].shape
        if shape[:: 1 if weight.transposed == sources[name].transposed else -1] != weight.shape:
            raise ValueError(
                f"the source's {name!r} has shape {shape}, and this layer's {weight.shape}: make "
                "both layers with the same sizes"
            )
    return sources


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _converted(
    value: Any, adapter: Any, format: Format | None, dtype: Any, flipped: bool, layered: bool
) -> Any:
    *factors, scale = adapter or (1.0,)

    def of_layer(value: Any, factors: list[Array]) -> Any:
        floats = dequantize(value) if is_quantized(value) else value
        if factors:
            update = jnp.matmul(*factors[::-1], precision=lax.Precision.HIGHEST)
            floats = floats.astype(jnp.float32) + scale * update.astype(jnp.float32)
        floats = floats.T if flipped else floats
        return quantize_as(floats, format) if format else floats.astype(dtype)

    if layered:  # a layer at a time, since the floats behind a stack of codes may not fit
        return lax.map(lambda each: of_layer(*each), (value, factors))
    return of_layer(value, factors)


def _on_auto_axes(leaf: Any) -> Any:
    """Where it lies. XLA may then move data where the trainer's shards cut a scale's block."""
    if not isinstance(sharding := getattr(leaf, "sharding", None), NamedSharding):
        return leaf
    names = sharding.mesh.axis_names
    mesh = Mesh(sharding.mesh.devices, names, (AxisType.Auto,) * len(names))
    return jax.device_put(leaf, NamedSharding(mesh, sharding.spec.update(reduced=frozenset())))


def _copy_like(value: Array, old: Any) -> Array:
    """Never the same buffer, which the trainer's next step may donate.

    An array that is tied to no device must stay so, or its programs would compile again.
    """
    if getattr(old, "committed", False):
        return jax.device_put(value, old.sharding, may_alias=False)
    return jnp.array(np.asarray(value) if getattr(value, "committed", False) else value)
