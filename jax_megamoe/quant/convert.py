"""From floats to a `QArray` and back."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_megamoe.quant import blocks, formats
from jax_megamoe.quant.constant import constant
from jax_megamoe.quant.foreign import as_qarray
from jax_megamoe.quant.qarray import QArray, is_quantized, require_whole_blocks


def quantize(
    x: ArrayLike,
    qtype: Any,
    block: Sequence[int | None],
    *,
    scale_dtype: DTypeLike = jnp.float32,
) -> QArray:
    """Scale each block of `x` so that its largest magnitude fills `qtype`, and round.

    A block that holds NaN or infinity gets a scale that is not finite; no other block changes.
    Differentiating `x` through it is an error: apply `stop_gradient` to `x`, or let an op round
    it with `compute_dtype`.

    Args:
        x: A float array of any shape.
        qtype: float8_e4m3fn, float8_e5m2, float4_e2m1fn, int8, int4 or "hifloat8".
        block: The extent of one scale along the trailing axes, `None` for a whole axis.
        scale_dtype: float32, bfloat16, or float8_e8m0fnu for powers of two, rounded up.

    Example:
        >>> quantize(jnp.ones((4, 320)), jnp.float8_e4m3fn, (1, 128)).scale.shape
        (4, 3)
    """
    if is_quantized(x):
        raise TypeError("x is already quantised; dequantize it first to change its format")
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x must be a float array; got {x.dtype}")
    scale_dtype = np.dtype(scale_dtype)
    if scale_dtype not in (jnp.float32, jnp.bfloat16, formats.E8M0):
        raise TypeError(
            f"scale_dtype must be float32, bfloat16 or float8_e8m0fnu; got {scale_dtype}"
        )
    block = blocks.canonical_block(block, x.ndim)
    return _quantize(x, formats.canonical_qtype(qtype), block, scale_dtype)


def dequantize(q: QArray, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The value of `q`, `(qvalue - zero_point) * scale`, computed in float32.

    Example:
        >>> dequantize(QArray(jnp.array([2, 4], jnp.int8), jnp.array([0.5])))
        Array([1., 2.], dtype=float32)
    """
    ours = as_qarray(q)
    if ours is None:
        raise TypeError(f"q must be a QArray; got {type(q).__name__}")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float type; got {np.dtype(dtype)}")
    require_whole_blocks(ours, "q")
    return _dequantize(ours, np.dtype(dtype))


# Compiled, so that a call outside `jit` makes no float32 copies of a large weight.
@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _quantize(
    x: jax.Array, qtype: formats.QType, block: blocks.Block, scale_dtype: np.dtype
) -> QArray:
    tiling = blocks.Tiling(x.shape, block)
    view = tiling.split(formats.widened(constant(x)))
    scale = formats.scale_for(tiling.amax(view), qtype, scale_dtype)
    spread = tiling.spread(formats.widened(scale))
    scaled = view / spread
    # A scale that was rounded may take the largest value to a code that x's dtype cannot hold.
    if scale_dtype != jnp.float32:
        scaled = formats.within(scaled, qtype, np.float32(jnp.finfo(x.dtype).max) / spread)
    return QArray(formats.encode(tiling.merge(scaled), qtype), scale, block=block, qtype=qtype)


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(q: QArray, dtype: np.dtype) -> jax.Array:
    q = lax.stop_gradient(q)
    tiling = blocks.Tiling(q.shape, q.block)
    view = tiling.split(formats.decode(q.qvalue, q.qtype))
    if q.zero_point is not None:
        view -= tiling.spread(formats.widened(q.zero_point))
    return tiling.merge(view * tiling.spread(formats.widened(q.scale))).astype(dtype)
