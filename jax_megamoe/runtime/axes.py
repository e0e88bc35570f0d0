"""Named axes: their sizes, and which of them a value varies over inside `shard_map`."""

from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Axes = tuple[Hashable, ...]
Tree = TypeVar("Tree")


def as_axes(axis_name: Any, argument: str = "axis_name") -> Axes:
    """`None`, one name or a sequence of names, as a tuple."""
    if axis_name is None:
        return ()
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if len(set(axes)) != len(axes):
        raise ValueError(f"{argument} must not name an axis twice, got {axis_name!r}")
    return axes


def count_ranks(axes: Axes, argument: str = "axis_name") -> int:
    try:
        return lax.axis_size(axes) if axes else 1
    except NameError as error:
        raise ValueError(
            f"{argument}={axes if len(axes) > 1 else axes[0]!r} is not bound here: make the call "
            "inside jax.shard_map, over a mesh that has this axis"
        ) from error


def varying_axes(tree: Any) -> frozenset[Hashable]:
    """The mesh axes over which any leaf may differ between ranks."""
    leaves = jax.tree.leaves(tree)
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in leaves))


def tracked_axes(axes: Axes) -> Axes:
    """Those of `axes` for which JAX knows what varies: no `vmap` axis, none with check_vma off."""
    return tuple(axis for axis in axes if axis in varying_axes(lax.axis_index(axis)))


def are_mesh_axes(axes: Axes) -> bool:
    """As against axes that `vmap` names."""
    return set(axes) <= set(jax.sharding.get_abstract_mesh().manual_axes)


def vary_alike(tree: Tree, also: Iterable[Hashable] = ()) -> Tree:
    """Marks every leaf as varying over all axes that any leaf does, and over the tracked `also`.

    This moves no data. Its transpose is the `psum` that a replicated input's gradient needs.
    """
    wanted = varying_axes(tree) | frozenset(also)

    def vary(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(wanted - varying_axes(leaf), key=str))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(vary, tree)


def require_unsharded(tree: Any, name: str) -> None:
    """Refuses an operand whose type says that it is sharded, since a kernel sees one device."""
    for leaf in jax.tree.leaves(tree):
        spec = jax.typeof(leaf).sharding.spec
        if unreduced := spec.unreduced | jax.typeof(leaf).manual_axis_type.unreduced:
            raise ValueError(
                f"{name} is an unreduced sum over {sorted(unreduced)}: finish that sum first"
            )
        if any(entry is not None for entry in spec):
            raise ValueError(
                f"{name} is sharded as {spec}: make the call inside jax.shard_map, over all the "
                "mesh axes that shard it"
            )


def _may_use_gloo(x: jax.Array) -> bool:
    """Gloo runs the collectives of CPU processes, and its reduce-scatter must never be called.

    It overwrites large chunks while it still sends them, which gives wrong sums and no error. It
    also fails if a peer is 30 s late. Its all-to-all moves the same bytes and has neither fault.
    """
    return x.size > 0 and jax.distributed.is_initialized() and jax.default_backend() == "cpu"


def psum_scatter(x: jax.Array, axes: Axes, axis: int = 0) -> jax.Array:
    """A tiled `psum_scatter`."""
    if not _may_use_gloo(x):
        return lax.psum_scatter(x, axes, scatter_dimension=axis, tiled=True)
    parts = x.reshape(*x.shape[:axis], count_ranks(axes), -1, *x.shape[axis + 1 :])
    return lax.all_to_all(parts, axes, axis, axis, tiled=True).sum(axis).astype(x.dtype)


def all_gather(x: jax.Array, axes: Axes, axis: int = 0) -> jax.Array:
    """A tiled `all_gather`. The gradient of JAX's own is a reduce-scatter."""

    def gather(x: jax.Array) -> jax.Array:
        return lax.all_gather(x, axes, axis=axis, tiled=True)

    def gather_tangent(dx: jax.Array, *primals: jax.Array) -> jax.Array:
        copies = jnp.concatenate([dx] * count_ranks(axes), axis)
        return lax.all_to_all(copies, axes, axis, axis, tiled=True)

    if not _may_use_gloo(x):
        return gather(x)
    with_own_tangent = jax.custom_jvp(gather)
    with_own_tangent.defjvps(gather_tangent)
    return with_own_tangent(x)


def all_gather_bytes(x: jax.Array, axes: Axes, axis: int = 0) -> jax.Array:
    """A tiled `all_gather` that sends FP8 as bytes, which XLA would otherwise widen."""
    if x.dtype.itemsize != 1 or not jnp.issubdtype(x.dtype, jnp.floating):
        return all_gather(x, axes, axis)
    return lax.all_gather(x.view("uint8"), axes, axis=axis, tiled=True).view(x.dtype)
