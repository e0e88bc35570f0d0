"""From floats to a `QArray` and back."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_megamoe.quant import blocks, qtypes
from jax_megamoe.quant.constant import constant
from jax_megamoe.quant.foreign import as_qarray
from jax_megamoe.quant.formats import Format, format_named
from jax_megamoe.quant.qarray import QArray, is_quantized, require_whole_blocks

_SCALE_DTYPES = (qtypes.F32, qtypes.BF16, qtypes.E8M0, qtypes.E4M3)


def quantize(
    x: ArrayLike,
    qtype: Any,
    block: Sequence[int | None] | None = None,
    *,
    scale_dtype: DTypeLike | None = None,
) -> QArray:
    """Scale each block of `x` so that its largest magnitude fills `qtype`, and round.

    A block that holds NaN or infinity gets a scale that is not finite; no other block changes.
    Differentiating `x` through it is an error: apply `stop_gradient` to `x`, or let an op round
    it with `compute_dtype`.

    Args:
        x: A float array of any shape.
        qtype: float8_e4m3fn, float8_e5m2, float4_e2m1fn, int8, int4 or "hifloat8". Without a
            `block`, it is the name of a whole format, such as "int4" or "mxfp4". A matrix
            `[out, in]` is then rounded as `Experts.quantize` rounds one.
        block: The extent of one scale along the trailing axes, `None` for a whole axis.
        scale_dtype: float32, which is the default, or bfloat16; float8_e4m3fn, under an outer scale
            for each matrix, as in NVFP4; or float8_e8m0fnu, for the smallest power of two that does
            not clip. That is the rule of NVIDIA and DeepSeek, whereas OCP's MX rule rounds down.

    Example:
        >>> quantize(jnp.ones((4, 320)), jnp.float8_e4m3fn, (1, 128)).scale.shape
        (4, 3)
    """
    if block is None:
        if not isinstance(qtype, str) or scale_dtype is not None:
            raise TypeError(
                'without a block, qtype must name a whole format, such as "int4", and there can '
                f"be no scale_dtype; got qtype={qtype!r} and scale_dtype={scale_dtype!r}"
            )
        format = format_named(qtype)
        blocks.canonical_block(format.block, (x := _floats(x)).ndim)
        return quantize_as(x, format)
    x, scale_dtype = _floats(x), np.dtype(jnp.float32 if scale_dtype is None else scale_dtype)
    if scale_dtype not in _SCALE_DTYPES:
        allowed = ", ".join(map(str, _SCALE_DTYPES))
        raise TypeError(f"scale_dtype must be one of {allowed}; got {scale_dtype}")
    block = blocks.canonical_block(block, x.ndim)
    return _quantize(x, Format(qtypes.canonical_qtype(qtype), block, scale_dtype), None)


def quantize_as(x: ArrayLike, format: Format) -> QArray:
    """As `quantize`, but with the scales that suit weights. Any zero points are 0."""
    return _quantize(_floats(x), format, _FITTED.get(format.name))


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


def _floats(x: ArrayLike) -> jax.Array:
    if is_quantized(x):
        raise TypeError("x is already quantised; dequantize it first to change its format")
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x must be a float array; got {x.dtype}")
    return x


# Compiled, so that a call outside `jit` makes no float32 copies of a large weight.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(x: jax.Array, format: Format, fit: Callable | None) -> QArray:
    tiling = blocks.Tiling(x.shape, format.block)
    view = tiling.split(qtypes.widened(constant(x)))
    if fit is not None:
        codes, scale = fit(view, tiling)
        codes = tiling.merge(codes).astype(format.qtype)
        return format.assemble(codes, scale.astype(format.scale_dtype))
    scale, grids = _scales(tiling.amax(view), format)
    spread = tiling.spread(jnp.where(scale == 0, 1, scale))  # A narrow scale may underflow.
    scaled = view / spread
    # A scale that was rounded may take the largest value to a code that x's dtype cannot hold.
    if format.scale_dtype != jnp.float32:
        scaled = qtypes.within(scaled, format.qtype, np.float32(jnp.finfo(x.dtype).max) / spread)
    return format.assemble(qtypes.encode(tiling.merge(scaled), format.qtype), *grids)


def _scales(amax: jax.Array, format: Format) -> tuple[jax.Array, list[jax.Array]]:
    """Their values in float32, and the arrays that the format keeps beside its codes."""
    if format.has_outer_scale:
        exact = qtypes.scale_for(amax, format.qtype, qtypes.F32)
        is_finite = jnp.isfinite(exact)  # Any other block must not spoil the whole matrix.
        largest = exact.max(range(amax.ndim)[-2:], keepdims=True, initial=0, where=is_finite)
        outer = qtypes.scale_for(largest, qtypes.E4M3, qtypes.F32)
        scale = qtypes.encode(jnp.where(is_finite, exact / outer, jnp.nan), qtypes.E4M3)
        return qtypes.widened(scale) * outer, [scale, outer]
    scale = qtypes.scale_for(amax, format.qtype, format.scale_dtype)
    zero_points = [jnp.zeros_like(scale, format.qtype)] if format.zero_points else []
    return qtypes.widened(scale), [scale, *zero_points]


def _fit_int4(view: jax.Array, tiling: blocks.Tiling) -> tuple[jax.Array, jax.Array]:
    """Each group's largest weight becomes the code -8, as in llama.cpp's Q4_0.

    Scales that err less over the whole group miss that weight, and give Granite a worse perplexity.
    """
    amax = tiling.amax(view)
    is_positive = (view == tiling.spread(amax)).any(-1).reshape(amax.shape)
    scale = jnp.where(is_positive, -1, 1) * jnp.maximum(amax, 1e-30) / 8
    return jnp.minimum(jnp.floor(view / tiling.spread(scale) + 0.5), 7), scale


def _fit_mxfp4(view: jax.Array, tiling: blocks.Tiling) -> tuple[jax.Array, jax.Array]:
    """The power of two that covers each group, or the next one down."""
    covering = qtypes.widened(qtypes.scale_for(tiling.amax(view), qtypes.E2M1, qtypes.E8M0))
    scales = [covering, covering / 2]

    def codes(scale: jax.Array) -> jax.Array:
        return _nearest_fp4(view / tiling.spread(scale))

    def squared_error(scale: jax.Array) -> jax.Array:
        # In units of the first scale, whose square neither overflows nor vanishes.
        return jnp.square((codes(scale) * tiling.spread(scale) - view) / tiling.spread(covering))

    first, second = _sums([squared_error(scale) for scale in scales], covering.shape)
    best = jnp.where(second < first, scales[1], scales[0])
    return codes(best), best


def _sums(terms: list[jax.Array], grid: blocks.Shape) -> list[jax.Array]:
    """Each over its groups, in one loop. Summed apart, XLA:CPU first writes each to memory."""
    zeros, last = [np.float32(0)] * len(terms), terms[0].ndim - 1
    sums = lax.reduce(terms, zeros, lambda a, b: list(map(jnp.add, a, b)), (last,))
    return [total.reshape(grid) for total in sums]


def _nearest_fp4(quotient: jax.Array) -> jax.Array:
    """The nearest code, in float32. Ties go to even."""
    step = jnp.where(abs(quotient) < 2, 0.5, jnp.where(abs(quotient) < 4, 1.0, 2.0))
    return jnp.clip(jnp.round(quotient / step) * step, -6, 6)


_FITTED = {"int4": _fit_int4, "mxfp4": _fit_mxfp4}
"""4 bits need more care than a block's largest magnitude. Each gives float32 codes, and scales."""


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(q: QArray, dtype: np.dtype) -> jax.Array:
    q = lax.stop_gradient(q)
    tiling = blocks.Tiling(q.shape, q.block)
    view = tiling.split(qtypes.decode(q.qvalue, q.qtype))
    if q.zero_point is not None:
        view -= tiling.spread(qtypes.widened(q.zero_point))
    return tiling.merge(view * tiling.spread(qtypes.widened(q.scale))).astype(dtype)
