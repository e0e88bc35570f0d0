"""Shards arrays over a mesh with Explicit or Auto axes, and runs a function on its ranks."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_megamoe.runtime.axes import Axes, as_axes


def as_entry(axes: Axes) -> Any:
    """Mesh axes as one entry of a `PartitionSpec`."""
    return axes[0] if len(axes) == 1 else axes or None


def bound_ranks(axes: Axes) -> int | None:
    """How many ranks the caller's `shard_map` has along these axes; None outside one."""
    try:
        return lax.axis_size(axes) if axes else None
    except NameError:
        return None


def shard(value: Array, mesh: Mesh, spec: PartitionSpec) -> Array:
    """Shards an array over a mesh with axes of either type, under `jit` or not."""
    if not isinstance(value, jax.core.Tracer):
        return jax.device_put(value, NamedSharding(mesh, spec))
    if mesh.explicit_axes:
        return _reshard_explicit_axes(value, mesh, spec)
    return lax.with_sharding_constraint(value, NamedSharding(mesh, spec))


def shard_like(value: Array, other: Array, mesh: Mesh) -> Array:
    """Shards `value` as `other` is, as far as that is known: while tracing, on Explicit axes."""
    if isinstance(value, jax.core.Tracer):
        spec = jax.typeof(other).sharding.spec
        return _reshard_explicit_axes(value, mesh, spec) if mesh.explicit_axes else value
    sharding = getattr(other, "sharding", None)
    spec = sharding.spec if isinstance(sharding, NamedSharding) else PartitionSpec()
    return shard(value, mesh, spec)


def put_like(value: Array, other: Any) -> Array:
    """`value` on the devices of `other`, so that a program which took that takes this too."""
    if any(isinstance(array, jax.core.Tracer) for array in (value, other)):
        return value
    return jax.device_put(value, other.sharding) if getattr(other, "committed", False) else value


def own_block(array: Array, spec: Iterable) -> Array:
    """This rank's part, under `spec`, of an array that all ranks hold."""
    for dim, entry in enumerate(spec):
        if axes := as_axes(entry):
            size = array.shape[dim] // lax.axis_size(axes)
            array = lax.dynamic_slice_in_dim(array, lax.axis_index(axes) * size, size, dim)
    return array


def token_axes(x: Array, mesh: Mesh, among: Axes) -> list[Axes]:
    """For each axis of `x` but the last, those mesh axes of `among` that split it in the layer.

    Explicit axes stay where they are. Where the tokens lie on an Auto axis is not known while
    tracing, so each in turn takes the first axis of `x` that it divides, as a batch does.
    """
    split = [as_axes(entry) for entry in jax.typeof(x).sharding.spec][: x.ndim - 1]
    split += [()] * (x.ndim - 1 - len(split))
    for axis in (axis for axis in among if axis in mesh.auto_axes):
        for dim, axes in enumerate(split):
            if x.shape[dim] % math.prod(mesh.shape[name] for name in (*axes, axis)) == 0:
                split[dim] = (*axes, axis)
                break
    return [tuple(axis for axis in axes if axis in among) for axes in split]


def run_on_ranks(
    f: Callable, mesh: Mesh, args: tuple, in_specs: tuple, out_specs: Any, data_axes: Axes = ()
) -> Any:
    """`shard_map` over every axis: along an axis left to XLA, it would gather a kernel's inputs.

    An argument that is `reduced` over `data_axes`, which split the tokens, keeps that mark.
    """

    def marked(array: Array, spec: PartitionSpec) -> PartitionSpec:
        free = set(data_axes).difference(*map(as_axes, spec))
        return PartitionSpec(*spec, reduced=jax.typeof(array).sharding.spec.reduced & free)

    if mesh.explicit_axes:
        in_specs = jax.tree.map(marked, args, jax.tree.broadcast(in_specs, args))
        args = jax.tree.map(lambda a, spec: _reshard_explicit_axes(a, mesh, spec), args, in_specs)
    return jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs)(*args)


def varying_where_reduced(tree: Any) -> Any:
    """Inside `shard_map`. Each rank then keeps its own gradient, for the caller to sum once.

    JAX casts a `reduced` operand itself only if the other varies over exactly those further axes.
    """

    def cast(array: Array) -> Array:
        reduced = jax.typeof(array).manual_axis_type.reduced
        return lax.pcast(array, tuple(sorted(reduced, key=str)), to="varying")

    return jax.tree.map(cast, tree)


def _reshard_explicit_axes(value: Array, mesh: Mesh, spec: PartitionSpec) -> Array:
    entries = spec.update(reduced=frozenset())
    explicit = [tuple(a for a in as_axes(entry) if a in mesh.explicit_axes) for entry in entries]
    spec = PartitionSpec(*explicit, reduced=spec.reduced)
    return jax.sharding.reshard(value, NamedSharding(mesh, spec))
