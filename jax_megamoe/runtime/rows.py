"""Rounds the rows of a product to a `compute_dtype`."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_megamoe.quant import QArray, quantize
from jax_megamoe.runtime.weights import SCALE_BLOCK

FP8 = np.dtype(jnp.float8_e4m3fn)
INT8 = np.dtype(jnp.int8)

FP8_BLOCK = (SCALE_BLOCK, SCALE_BLOCK)
"""The weights that share a scale beside e4m3 rows."""

ROW_BLOCKS = {FP8: (1, SCALE_BLOCK), INT8: (1, SCALE_BLOCK)}
"""The channels that share a scale in 8-bit rows."""


def as_rows(values: jax.Array | QArray, dtype: np.dtype) -> jax.Array | QArray:
    """Rounded to `dtype`, with scales if that has 8 bits."""
    if isinstance(values, QArray):
        return values
    return (
        quantize(values, dtype, ROW_BLOCKS[dtype]) if dtype in ROW_BLOCKS else values.astype(dtype)
    )
