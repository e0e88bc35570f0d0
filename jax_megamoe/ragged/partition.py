"""Lets XLA partition `ragged_dot` over Auto axes, so that each device multiplies what it holds.

Only the compiler knows how the arrays lie, so it calls back for one device's program.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir

from jax_megamoe.quant import QArray
from jax_megamoe.ragged import window
from jax_megamoe.ragged.operands import Operands, Options
from jax_megamoe.ragged.split import DIMENSIONS, Split, choose
from jax_megamoe.runtime import account, choice, kernel_call
from jax_megamoe.runtime.axes import psum_scatter
from jax_megamoe.runtime.backends import NATIVE
from jax_megamoe.version import __version__

Lower = Callable[[Operands, Options, str], jax.Array]


def over_auto_axes(context: Any, lower: Lower, options: Options) -> tuple[Any, Lower]:
    """The lowering context and function to use in place of these."""
    if options.provider.op != "ragged_dot" or not _may_be_sharded(context):
        return context, lower
    _warn_of_the_cache()
    module, callbacks = context.module_context, _Callbacks()
    module.add_keepalive(callbacks)
    # JAX gives a lowering no devices, and custom_partitioning needs only their order.
    count = module.axis_context.num_devices
    numbered = mlir.ShardingContext(count, tuple(range(count)))
    module = module.replace(axis_context=numbered, keepalives=callbacks)
    return context.replace(module_context=module), functools.partial(_partitioned, lower)


class _Callbacks(list):
    """They live as long as the program. A compiled one needs them no more, and is saved without."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


def _warn_of_the_cache() -> None:
    flag = "jax_remove_custom_partitioning_ptr_from_cache_key"
    settings = jax.config.values
    is_on = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    if is_on and not settings.get(flag, True):
        message = "no other process will find a program that partitions ragged_dot in the cache"
        choice.warn_once(flag, f'{message}: call jax.config.update("{flag}", True)')


def _may_be_sharded(context: Any) -> bool:
    """And whether XLA can then call back: not inside `shard_map`, nor from an exported program."""
    module = context.module_context
    meshes = [aval.sharding.mesh for aval in context.avals_in]
    return (
        isinstance(module.axis_context, mlir.ShardingContext)
        and module.axis_context.num_devices > 1
        and not any(mesh.are_all_axes_explicit for mesh in meshes if not mesh.empty)
        and not module.lowering_parameters.for_export
        and jax.config.values.get("jax_use_shardy_partitioner", True)
    )


def _partitioned(lower: Lower, operands: Operands, options: Options, platform: str) -> jax.Array:
    dimensions = DIMENSIONS[options.product]

    def multiply(operands: Operands, dtype: np.dtype = options.out_dtype) -> jax.Array:
        return lower(operands, dataclasses.replace(options, out_dtype=dtype), platform)

    def partition(mesh: Any, shapes: tuple[Operands], result: Any) -> tuple[Any, ...]:
        lhs, rhs = shapes[0][:2]
        split = choose(options.product, (lhs, rhs, result))
        if options.provider.implementation in NATIVE and not options.provider.may_fall_back:
            parts = split.part_of(lhs, dimensions[0]), split.part_of(rhs, dimensions[1])
            sizes: Any = jax.ShapeDtypeStruct(parts[1].shape[:1], jnp.int32)
            if kernel_call.refusal(lambda o: multiply(_in_own_blocks(o)), Operands(*parts, sizes)):
                split = choose(options.product, (lhs, rhs, result), whole="kn")
        shardings: Any = (
            split.of_operand(lhs, dimensions[0]),
            split.of_operand(rhs, dimensions[1]),
            jax.NamedSharding(split.mesh, jax.P()),
        )

        def program(operands: Operands) -> jax.Array:
            # It is traced during compilation, where the caller's mesh may be set.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return _on_one_device(multiply, options.out_dtype, split, operands)

        return split.mesh, program, split.of_result(), (Operands(*shardings),)

    product = custom_partitioning(lambda operands: multiply(operands))
    rule, summed = _sharding_rule(operands, dimensions)
    product.def_partition(
        partition, decode_shardings=False, sharding_rule=rule, reduction_factors=summed
    )
    account.note("exchange", "as XLA partitions it; each device then chooses anew for its part")
    # The compilation cache does not see the program that is called back for, so it is named here.
    with set_xla_metadata(megamoe=f"{__version__} {options} {jax.tree.structure(operands)}"):
        return product(operands)


def _sharding_rule(operands: Operands, dimensions: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """As an einsum, and the dimensions that it sums. Scales may have dimensions of their own."""
    terms: list[str] = []
    for operand, names in zip(operands[:2], dimensions[:2], strict=True):
        for leaf in jax.tree.leaves(operand):
            sizes = zip(names, leaf.shape, operand.shape, strict=True)
            own = (name if size == full else f"{name}{len(terms)}" for name, size, full in sizes)
            terms.append(" ".join(own))
    # Shardy wants them in the order in which they first appear.
    summed = tuple(name for name in "mkg" if name not in dimensions[2])
    return f"{', '.join(terms)}, sizes -> {' '.join(dimensions[2])}", summed


def _on_one_device(
    multiply: Callable[..., jax.Array], out_dtype: np.dtype, split: Split, operands: Operands
) -> jax.Array:
    axes, operands = split.axes, _in_own_blocks(operands)
    summed = {name: axes[name] for name in axes if axes[name] and name not in split.scattered}
    # A row is in one group, so a sum over groups only adds zeros to it.
    dtype = out_dtype if set(summed) <= {"g"} else np.dtype(jnp.float32)
    multiply = functools.partial(multiply, dtype=dtype)
    if axes["m"]:
        operands = _with_own_rows(operands, lax.axis_index(axes["m"]), split.count(axes["m"]))
    if axes["g"]:
        count = len(operands.group_sizes) // split.count(axes["g"])
        part = window.from_group(multiply, operands, lax.axis_index(axes["g"]) * count, count)
    else:
        part = multiply(operands)

    left = [axis for each in summed.values() for axis in each]
    for dimension, more in enumerate(split.scattered.values()):
        if more:
            part = psum_scatter(part, more, dimension)
            left = [axis for axis in left if axis not in more]
    return lax.psum(part, tuple(left)).astype(out_dtype)


def _in_own_blocks(operands: Operands) -> Operands:
    """Where one scale serves a whole dimension, a part may be shorter than a block."""
    sides = (x.in_blocks(x.block) if isinstance(x, QArray) else x for x in operands[:2])
    return operands._replace(lhs=next(sides), rhs=next(sides))


def _with_own_rows(operands: Operands, index: jax.Array, count: int) -> Operands:
    """With the sizes that the groups have within the `index`th of `count` runs of rows."""
    num_rows = operands.lhs.shape[0]
    whole = operands._replace(lhs=jax.ShapeDtypeStruct((count * num_rows, 0), jnp.float32))
    bounds = jnp.clip(whole.group_bounds() - index * num_rows, 0, num_rows)
    return operands._replace(group_sizes=jnp.diff(bounds))
