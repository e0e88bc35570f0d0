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

    def error(scale: jax.Array) -> jax.Array:
        # In units of the first scale, whose square neither overflows nor vanishes.
        distance = (codes(scale) * tiling.spread(scale) - view) / tiling.spread(scales[0])
        return per_group(jnp.square(distance).sum(-1))

    amax = tiling.amax(view)
    if qtype == jnp.int4:
        peak = jnp.where(per_group(view.max(-1)) < amax, -1, 1) * jnp.maximum(amax, 1e-30)
        scales = [formats.widened((peak / code).astype(scale_dtype)) for code in _INT4_PEAKS]
    else:
        covering = formats.widened(formats.scale_for(amax, qtype, scale_dtype))
        scales = [covering, covering / 2]
    best, least = scales[0], error(scales[0])
    for scale in scales[1:]:
        found = error(scale)
        best, least = jnp.where(found < least, scale, best), jnp.minimum(found, least)
    return QArray(
        tiling.merge(codes(best)).astype(qtype), best.astype(scale_dtype), block=(1, group)
    )


def _nearest(quotient: jax.Array, qtype: np.dtype) -> jax.Array:
    """The nearest code, in float32. Ties go to even."""
    if qtype == jnp.int4:
        return jnp.clip(jnp.round(quotient), -8, 7)
    step = jnp.where(abs(quotient) < 2, 0.5, jnp.where(abs(quotient) < 4, 1.0, 2.0))
    return jnp.clip(jnp.round(quotient / step) * step, -6, 6)
