"""`ragged_dot`: a matmul in which each run of rows has a matrix of its own."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_megamoe.quant import QArray, dequantize, regrid
from jax_megamoe.ragged import dtypes, explicit, primitive, window
from jax_megamoe.ragged.operands import Operands, Provider
from jax_megamoe.runtime import arguments, axes, choice, tuning
from jax_megamoe.runtime.rows import NARROW, ROW_BLOCK

_ROWS = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))


def ragged_dot(
    lhs: Any,
    rhs: Any,
    group_sizes: Any,
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
    group_offset: Any = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    *,
    reduction_order: Any = None,
    transpose_rhs: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """`lax.ragged_dot`: the rows of each group times that group's matrix, summed in float32.

    Args:
        lhs: `[M, k]` in bfloat16, float16 or float32, or a `QArray`. Other dtypes are left to
            `lax.ragged_dot`.
        rhs: `[G, k, n]`, likewise. A `QArray` is a constant.
        group_sizes: `[G]`. Groups follow each other from row 0, and need no padding. A negative
            size counts as 0, and groups are cut off at row M.
        precision: As for `lax.dot`. Products of floats are exact, which meets every
            `lax.Precision` and every algorithm that stands in for float32. `BF16_BF16_F32` and
            `F16_F16_F32` round the operands first. Other algorithms are left to `lax.ragged_dot`.
        preferred_element_type: Of the result. By default it is the float operands' dtype, float32
            if they differ, or bfloat16 if both operands are quantised.
        group_offset: `[1]` or a scalar: the group whose matrix is `rhs[0]`. `group_sizes` may then
            list more groups than `rhs` holds, and the rows of the others are zero. It costs a copy
            of `lhs` and one of the result.
        out_sharding: Of the result, over Explicit axes. Operands that are sharded over such axes
            need it.
        reduction_order: `None` or "unordered", which are the orders that XLA takes too.
        transpose_rhs: Whether `rhs` is `[G, n, k]`. Store quantised weights this way.
        implementation: "cuda", "cpu", "xla", "reference" or "interpret". `None` takes the fastest
            that supports the call.

    Returns:
        `[M, n]`. Rows past the last group are zero, whatever `lhs` holds there. M must be below
        2^31, counting `vmap` axes.

    Example:
        >>> rhs = jnp.stack([jnp.ones((8, 8)), 2 * jnp.ones((8, 8))])
        >>> mm.ragged_dot(jnp.ones((4, 8)), rhs, jnp.array([1, 2]))[:, 0].tolist()
        [8.0, 16.0, 16.0, 0.0]
    """
    choice.check_name(implementation)
    if getattr(reduction_order, "name", reduction_order) not in (None, "unordered"):
        raise NotImplementedError(
            'reduction_order must be None or "unordered", since each kernel sums in an order of '
            f"its own; got {reduction_order!r}"
        )
    call = functools.partial(
        _check_and_run,
        algorithm=dtypes.algorithm_of(precision),
        preferred=preferred_element_type,
        transpose_rhs=bool(transpose_rhs),
        provider=Provider("ragged_dot", implementation, tuning.current()),
    )
    return explicit.with_out_sharding(call, (lhs, rhs, group_sizes, group_offset), out_sharding)


def _check_and_run(
    lhs: Any,
    rhs: Any,
    sizes: Any,
    offset: Any,
    *,
    algorithm: Any,
    preferred: Any,
    transpose_rhs: bool,
    provider: Provider,
) -> jax.Array:
    lhs, rhs = _operand("lhs", lhs), _operand("rhs", rhs)
    sizes = arguments.int32_array("group_sizes", sizes)
    offset = None if offset is None else _offset(offset)
    _check_shapes(lhs, rhs, transpose_rhs)
    _check_groups(rhs.shape[0], sizes, offset)
    dtype = None if preferred is None else jax.dtypes.canonicalize_dtype(preferred)
    dtypes.check_kinds(lhs, rhs, dtype)
    if reason := dtypes.why_left_to_jax(lhs, rhs, algorithm, dtype):
        if provider.implementation not in (None, "xla"):
            raise choice.Refused(f'only "xla" takes {reason}', provider.implementation)
        if isinstance(lhs, QArray) or isinstance(rhs, QArray):
            raise TypeError(f"a QArray cannot be multiplied with {reason}: dequantize it first")
        return _run_in_jax(lhs, rhs, sizes, offset, transpose_rhs, dtype, algorithm)
    dtype = dtypes.default_result(lhs, rhs) if dtype is None else dtype
    return _run(lhs, rhs, sizes, offset, transpose_rhs, dtype, algorithm, provider)


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7), inline=True)
def _run(
    lhs: Any,
    rhs: Any,
    sizes: jax.Array,
    offset: jax.Array | None,
    transpose_rhs: bool,
    dtype: np.dtype,
    algorithm: Any,
    provider: Provider,
) -> jax.Array:
    if 0 in lhs.shape + rhs.shape:
        return jnp.zeros((lhs.shape[0], rhs.shape[1 if transpose_rhs else 2]), dtype)
    lhs, rhs = dtypes.rounded(lhs, algorithm), dtypes.rounded(rhs, algorithm)
    if isinstance(rhs, QArray):
        rhs = regrid.with_own_scales(rhs)
        lhs = _as_scaled_rows(lhs) if isinstance(lhs, QArray) else lhs
    elif isinstance(lhs, QArray):
        lhs = dequantize(lhs)
    else:
        lhs = lhs.astype(arguments.promoted(lhs.dtype, rhs.dtype))

    def multiply(operands: Operands) -> jax.Array:
        return primitive.dot(operands, transpose_rhs, dtype, provider)

    return _at_offset(multiply, Operands(lhs, rhs, sizes), offset)


@functools.partial(jax.jit, static_argnums=(4, 5, 6), inline=True)
def _run_in_jax(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    offset: jax.Array | None,
    transpose_rhs: bool,
    dtype: np.dtype | None,
    algorithm: Any,
) -> jax.Array:
    def multiply(operands: Operands) -> jax.Array:
        bounds = operands.group_bounds()
        # Not lax.ragged_dot, which a caller may have replaced with ours.
        result = lax.ragged_dot_general(*operands[:2], jnp.diff(bounds), _ROWS, algorithm, dtype)
        in_a_group = lax.iota(jnp.int32, len(lhs))[:, None] < bounds[-1]
        return jnp.where(in_a_group, result, jnp.zeros_like(result))

    operands = axes.vary_alike(Operands(lhs, rhs.mT if transpose_rhs else rhs, sizes))
    return _at_offset(multiply, operands, offset)


def _at_offset(multiply: Any, operands: Operands, offset: jax.Array | None) -> jax.Array:
    if offset is None:
        return multiply(operands)
    return window.from_group(multiply, operands, offset, operands.rhs.shape[0])


def _as_scaled_rows(lhs: QArray) -> jax.Array | QArray:
    """In the kernels' blocks, if that changes no value. Otherwise in float32."""
    extent, depth = lhs.block_shape[1], lhs.shape[1]
    is_plain = lhs.dtype in NARROW and lhs.zero_point is None
    if not is_plain or (extent % ROW_BLOCK[1] and extent < depth):
        return dequantize(lhs)
    return regrid.in_float32_blocks(lhs, ROW_BLOCK)


def _operand(name: str, value: Any) -> Any:
    """An array of a dtype that our products lack is passed on, for `lax.ragged_dot`."""
    is_array = isinstance(value, jax.Array | np.ndarray)
    if is_array and jax.dtypes.canonicalize_dtype(value.dtype) not in arguments.FLOATS:
        return jnp.asarray(value)
    return arguments.float_or_quantized(name, value)


def _offset(offset: Any) -> jax.Array:
    offset = arguments.int32_array("group_offset", arguments.as_array(offset))
    if offset.shape not in ((), (1,)):
        raise ValueError(f"group_offset must be a scalar or of shape (1,), got {offset.shape}")
    return offset


def _check_shapes(lhs: Any, rhs: Any, transpose_rhs: bool) -> None:
    if lhs.ndim != 2:
        raise ValueError(f"lhs must be [M, k], got {lhs.shape}")
    depth, names = lhs.shape[1], "G, n, k" if transpose_rhs else "G, k, n"
    if rhs.ndim != 3 or rhs.shape[2 if transpose_rhs else 1] != depth:
        fits_otherwise = rhs.ndim == 3 and depth in rhs.shape[1:]
        hint = f": pass transpose_rhs={not transpose_rhs}" if fits_otherwise else ""
        raise ValueError(f"rhs must be [{names}] with lhs's k = {depth}, got {rhs.shape}{hint}")


def _check_groups(num_matrices: int, sizes: jax.Array, offset: jax.Array | None) -> None:
    has_more = offset is not None and sizes.ndim == 1 and len(sizes) > num_matrices
    if sizes.shape != (num_matrices,) and not has_more:
        raise ValueError(
            f"group_sizes must be ({num_matrices},), one for each matrix of rhs, or longer with a "
            f"group_offset; got {sizes.shape}"
        )
