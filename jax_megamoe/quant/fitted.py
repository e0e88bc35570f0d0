"""Quantisation to 4 bits, where the choice of each block's scale is worth a search."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_megamoe.quant import blocks, formats
from jax_megamoe.quant.qarray import QArray

# Where a block's largest value may land. int4 reaches one further below zero than above.
_INT4_PEAKS = (-8.0, -7.0, -7.5, -8.5, -9.0)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def quantize_fitted(x: Array, qtype: np.dtype, group: int, scale_dtype: np.dtype) -> QArray:
    """`x` in groups along its last axis. Each takes the best of a few roundings."""
    tiling = blocks.Tiling(x.shape, (1, group))
    view = tiling.split(formats.widened(lax.stop_gradient(x)))
    fit = _fit_int4 if qtype == jnp.int4 else _fit_fp4
    codes, scale = fit(view, tiling, scale_dtype)
    return QArray(tiling.merge(codes).astype(qtype), scale.astype(scale_dtype), block=(1, group))


def _fit_int4(view: Array, tiling: blocks.Tiling, scale_dtype: np.dtype) -> tuple[Array, Array]:
    """The codes that point most nearly along each group, and the scale that does not shrink it.

    The scale of least squared error does, by under 1%. Those errors all have one sign, so through
    an expert's three matrices and a model's layers they add up, and cost more than the noise.
    """
    amax = tiling.amax(view)
    is_positive = (view == tiling.spread(amax)).any(-1).reshape(amax.shape)
    peak = jnp.where(is_positive, 1, -1) * jnp.maximum(amax, 1e-30)
    unit = view / tiling.spread(peak)  # whose squares neither overflow nor vanish

    def codes(peak_code: Array | float) -> Array:
        return jnp.clip(jnp.round(unit * peak_code), -8, 7)

    terms = [term for q in map(codes, _INT4_PEAKS) for term in (q * unit, q * q)]
    energy, *sums = _sums([unit * unit, *terms], amax.shape)
    overlaps, lengths = sums[::2], sums[1::2]
    misses = [
        -overlap * overlap / length for overlap, length in zip(overlaps, lengths, strict=True)
    ]
    peak_code = _least(misses, [jnp.full_like(peak, code) for code in _INT4_PEAKS])
    step = jnp.where(energy > 0, energy / _least(misses, overlaps), 1)
    return codes(tiling.spread(peak_code)), peak * step


def _fit_fp4(view: Array, tiling: blocks.Tiling, scale_dtype: np.dtype) -> tuple[Array, Array]:
    """The power of two that covers each group, or the next one down."""
    qtype = np.dtype(jnp.float4_e2m1fn)
    covering = formats.widened(formats.scale_for(tiling.amax(view), qtype, scale_dtype))
    scales = [covering, covering / 2]

    def codes(scale: Array) -> Array:
        return _nearest_fp4(view / tiling.spread(scale))

    def squared_error(scale: Array) -> Array:
        # In units of the first scale, whose square neither overflows nor vanishes.
        return jnp.square((codes(scale) * tiling.spread(scale) - view) / tiling.spread(covering))

    best = _least(_sums([squared_error(scale) for scale in scales], covering.shape), scales)
    return codes(best), best


def _least(errors: list[Array], choices: list[Array]) -> Array:
    """For each group, the first choice with the least error."""
    best, least = choices[0], errors[0]
    for choice, error in zip(choices[1:], errors[1:], strict=True):
        best, least = jnp.where(error < least, choice, best), jnp.minimum(error, least)
    return best


def _sums(terms: list[Array], grid: blocks.Shape) -> list[Array]:
    """Each over its groups, in one loop. Summed apart, XLA:CPU first writes each to memory."""
    zeros, last = [np.float32(0)] * len(terms), terms[0].ndim - 1
    sums = lax.reduce(terms, zeros, lambda a, b: list(map(jnp.add, a, b)), (last,))
    return [total.reshape(grid) for total in sums]


def _nearest_fp4(quotient: Array) -> Array:
    """The nearest code, in float32. Ties go to even."""
    step = jnp.where(abs(quotient) < 2, 0.5, jnp.where(abs(quotient) < 4, 1.0, 2.0))
    return jnp.clip(jnp.round(quotient / step) * step, -6, 6)
