"""Quantisation to 4 bits, where the choice of each block's scale is worth a search."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_megamoe.quant import blocks, formats
from jax_megamoe.quant.qarray import QArray

# Where a block's largest value may land. int4 reaches one further below zero than above.
_INT4_PEAKS = (-8.0, -7.0, -7.5, -8.5, -9.0)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def quantize_fitted(x: jax.Array, qtype: np.dtype, group: int, scale_dtype: np.dtype) -> QArray:
    """`x` in groups along its last axis. Each takes, of a few scales, the one that errs least."""
    tiling = blocks.Tiling(x.shape, (1, group))
    view = tiling.split(formats.widened(lax.stop_gradient(x)))

    def per_group(values: jax.Array) -> jax.Array:
        return values.reshape(*x.shape[:-1], -(-x.shape[-1] // group))

    def codes(scale: jax.Array) -> jax.Array:
        return _nearest(view / tiling.spread(scale), qtype)

    def squared_error(scale: jax.Array) -> jax.Array:
        # In units of the first scale, whose square neither overflows nor vanishes.
        return jnp.square((codes(scale) * tiling.spread(scale) - view) / tiling.spread(scales[0]))

    amax = tiling.amax(view)
    if qtype == jnp.int4:
        is_positive = per_group((view == tiling.spread(amax)).any(-1))
        peak = jnp.where(is_positive, 1, -1) * jnp.maximum(amax, 1e-30)
        scales = [formats.widened((peak / code).astype(scale_dtype)) for code in _INT4_PEAKS]
    else:
        covering = formats.widened(formats.scale_for(amax, qtype, scale_dtype))
        scales = [covering, covering / 2]
    errors = [per_group(error) for error in _sums([squared_error(scale) for scale in scales])]
    best, least = scales[0], errors[0]
    for scale, error in zip(scales[1:], errors[1:], strict=True):
        best, least = jnp.where(error < least, scale, best), jnp.minimum(error, least)
    return QArray(
        tiling.merge(codes(best)).astype(qtype), best.astype(scale_dtype), block=(1, group)
    )


def _sums(terms: list[jax.Array]) -> list[jax.Array]:
    """Each along its last axis, in one loop. Summed apart, XLA:CPU first writes each to memory."""
    zeros = [np.float32(0)] * len(terms)
    return lax.reduce(terms, zeros, lambda a, b: list(map(jnp.add, a, b)), (terms[0].ndim - 1,))


def _nearest(quotient: jax.Array, qtype: np.dtype) -> jax.Array:
    """The nearest code, in float32. Ties go to even."""
    if qtype == jnp.int4:
        return jnp.clip(jnp.round(quotient), -8, 7)
    step = jnp.where(abs(quotient) < 2, 0.5, jnp.where(abs(quotient) < 4, 1.0, 2.0))
    return jnp.clip(jnp.round(quotient / step) * step, -6, 6)
