"""Weights `[..., out, in]` as the operands that ffi/bindings/weights_call.cc reads."""

import jax
import jax.numpy as jnp

from jax_megamoe.quant import QArray, formats, layout
from jax_megamoe.runtime.kernel_call import Refused

MIN_GROUP = 32
"""The fewest weights along the depth that a kernel lets share a scale."""

SCALE_BLOCK = 128
"""The only number of output channels, besides 1, that it lets share one."""

_SCALE_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16, formats.E8M0)


def weight_operands(name: str, weights: jax.Array | QArray) -> dict[str, jax.Array]:
    """The codes are never touched. Scales of an odd geometry are repeated into a usual one."""
    if not isinstance(weights, QArray):
        return {name: weights}
    if weights.zero_point is not None:
        raise Refused(f"it takes no zero points, and {name} has them")
    if formats.is_hifloat8(weights.qtype):
        raise Refused(f"it takes no hifloat8 weights, and {name} holds them")
    (columns, group), (num_columns, depth) = weights.block_shape[-2:], weights.shape[-2:]
    if group < depth:
        if group % MIN_GROUP:
            raise Refused(f"it needs groups of a multiple of {MIN_GROUP}, and {name} has {group}")
        weights = layout.reblocked(weights, weights.ndim - 1, group & -group)
    in_blocks = columns % SCALE_BLOCK == 0 or columns >= num_columns
    scale = layout.reblocked(weights, weights.ndim - 2, SCALE_BLOCK if in_blocks else 1).scale
    if in_blocks or scale.dtype not in _SCALE_DTYPES:
        scale = scale.astype(jnp.float32)
    return {name: weights.qvalue, f"{name}.scale": scale}
