"""The matmul ops in jnp and XLA's collectives, for any platform."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_megamoe.dense.operands import Matrix, Operands, Options
from jax_megamoe.quant import QArray, qtypes, regrid
from jax_megamoe.runtime.arguments import values
from jax_megamoe.runtime.axes import psum_scatter

MAX_INT32_DEPTH = 2**31 // 128**2 - 1
"""The longest sum of int8 products that cannot overflow int32."""


def matmul(operands: Operands, options: Options) -> jax.Array:
    product = _product(operands.x, operands.w, options.transpose_w)
    return finish(partial_result(product, operands, options), operands, options)


def partial_result(product: jax.Array, operands: Operands, options: Options) -> jax.Array:
    """This rank's, in the wire dtype, from `x @ w` in float32."""
    if operands.addend is not None:
        product += spread(operands.addend, product.shape)
    return product.astype(options.wire_dtype)


def finish(partial: jax.Array, operands: Operands, options: Options) -> jax.Array:
    """The result, from this rank's partial result in the wire dtype."""
    total = qtypes.widened(sum_over_ranks(partial, options))
    for term in (operands.bias, operands.residual):
        if term is not None:
            # Not `+`, whose `jit` JAX cannot put under two vmaps if one has an `spmd_axis_name`.
            total = lax.add(total, spread(term, total.shape))
    return total.astype(options.out_dtype)


def sum_over_ranks(partial: jax.Array, options: Options) -> jax.Array:
    if options.scatter_axis is None:
        return lax.psum(partial, options.axes)
    axis = partial.ndim + options.scatter_axis
    if partial.shape[axis] == 0:  # XLA refuses to scatter an empty axis.
        return partial
    return psum_scatter(partial, options.axes, axis)


def spread(term: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(qtypes.widened(term), shape)


def dot(x: jax.Array, w: jax.Array, transpose_w: bool, dtype: DTypeLike) -> jax.Array:
    # Without HIGHEST, a GPU multiplies float32 as TF32.
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    contracted = ((x.ndim - 1,), (1 if transpose_w else 0,))
    return lax.dot_general(x, w, (contracted, ((), ())), precision, dtype)


def sums_in_int32(x: QArray, w: QArray, transpose_w: bool) -> bool:
    """Whether the product is one of integers, with all scales outside the sum."""
    return x.shape[-1] <= MAX_INT32_DEPTH and all(
        qtypes.is_integer(q.qtype) and q.zero_point is None and regrid.constant_along(q, k_axis)
        for q, k_axis in ((x, -1), (w, int(transpose_w)))
    )


def scaled(sums: jax.Array, x: QArray, w: QArray, transpose_w: bool) -> jax.Array:
    """`x @ w` in float32, from the int32 product of their codes."""
    for axis in range(x.ndim - 1):
        x = regrid.reblocked(x, axis, 1)
    column_scale = regrid.reblocked(w, 0 if transpose_w else 1, 1).scale.ravel()
    scale = spread(x.scale, sums.shape) * spread(column_scale, sums.shape)
    return sums.astype(jnp.float32) * scale


def _product(x: Matrix, w: Matrix, transpose_w: bool) -> jax.Array:
    """`x @ w` in float32."""
    if isinstance(x, QArray) and isinstance(w, QArray) and sums_in_int32(x, w, transpose_w):
        sums = dot(x.qvalue.astype(jnp.int8), w.qvalue.astype(jnp.int8), transpose_w, jnp.int32)
        return scaled(sums, x, w, transpose_w)
    plain = not isinstance(x, QArray) and not isinstance(w, QArray) and x.dtype == w.dtype
    dtype = x.dtype if plain else jnp.float32
    return dot(values(x, dtype), values(w, dtype), transpose_w, jnp.float32)
