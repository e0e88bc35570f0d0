"""`ragged_dot` on Explicit axes. They are Auto for the call, so one partitioner serves both."""

from collections.abc import Callable
from typing import Any

import jax

_OR_SHARD_MAP = "make the call inside jax.shard_map, over all the mesh axes that shard it"


def with_out_sharding(
    call: Callable[..., jax.Array], operands: tuple[Any, ...], out_sharding: Any
) -> jax.Array:
    """`call(*operands)`, where `call` takes only operands whose types are not sharded."""
    arrays = (leaf for leaf in jax.tree.leaves(operands) if isinstance(leaf, jax.Array))
    specs = [jax.typeof(array).sharding.spec for array in arrays]
    if out_sharding is None:
        for spec in filter(any, specs):
            raise ValueError(
                f"an operand is sharded as {spec}: pass out_sharding, or {_OR_SHARD_MAP}"
            )
        return call(*operands)

    mesh, out_spec = _mesh_and_spec(out_sharding)
    for spec in (*specs, out_spec):
        # Auto axes have no such marks, and JAX would take each device's whole sum for a part of it.
        if spec.reduced or spec.unreduced:
            raise NotImplementedError(
                f"with out_sharding, no array may be reduced or unreduced, and one is {spec}: "
                + _OR_SHARD_MAP
            )
    if not mesh.explicit_axes:
        return jax.reshard(call(*operands), out_sharding)
    # NumPy's sizes and offset go round, since JAX would keep only the low half of an int64.
    passed = {i: each for i, each in enumerate(operands) if i < 2 or isinstance(each, jax.Array)}

    def on_auto_axes(passed: dict[int, Any]) -> jax.Array:
        return call(*map(passed.get, range(len(operands)), operands))

    switched = jax.sharding.auto_axes(on_auto_axes, axes=mesh.explicit_axes)
    return switched(passed, out_sharding=out_sharding)


def _mesh_and_spec(sharding: Any) -> tuple[Any, jax.P]:
    if isinstance(sharding, jax.NamedSharding):
        return sharding.mesh, sharding.spec
    if isinstance(sharding, jax.P):
        return jax.sharding.get_abstract_mesh(), sharding
    raise TypeError(f"out_sharding must be a PartitionSpec or a NamedSharding, got {sharding!r}")
