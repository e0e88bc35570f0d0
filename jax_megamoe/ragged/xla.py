"""The grouped products from `lax.ragged_dot_general`, or from a function like it."""

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax import lax

from jax_megamoe.quant import QArray
from jax_megamoe.ragged.operands import Operands, Options, Product, group_bounds, is_16_bit
from jax_megamoe.runtime import choice
from jax_megamoe.runtime.arguments import values

_DIMENSIONS = {
    Product.DOT: lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,)),
    Product.DOT_TRANSPOSED: lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), (0,), (0,)),
    Product.OUTER: lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ()),
}


def is_grouped(operands: Operands, options: Options, platform: str) -> bool:
    """Whether XLA has a true grouped kernel. Otherwise it multiplies every row by every matrix."""
    if isinstance(operands.rhs, QArray):
        return False
    if platform != "cuda":
        return platform in ("tpu", "rocm")
    # That of cuDNN, which is on by default from this release.
    least = 9 if options.product is Product.OUTER else 8
    return (
        jaxlib.version.__version_info__ >= (0, 12, 2)
        and is_16_bit(operands.lhs)
        and _result_dtype(operands, options, platform) == operands.lhs.dtype
        and all(least <= float(gpu.compute_capability) < 12 for gpu in choice.cuda_devices())
    )


def multiply(operands: Operands, options: Options, platform: str) -> jax.Array:
    lhs, rhs, _, layer = operands
    dtype = np.dtype(jnp.float32) if isinstance(lhs, QArray) else lhs.dtype
    rhs = rhs if layer is None else jax.tree.map(lambda leaf: leaf[layer], rhs)
    lhs, rhs = values(lhs, dtype), values(rhs, dtype)

    # What such a function does with rows past the last group, or an empty one, is undefined.
    bounds = group_bounds(operands.group_sizes, len(lhs))
    sizes, in_a_group = (
        jnp.diff(bounds),
        jnp.arange(len(lhs), dtype=jnp.int32)[:, None] < bounds[-1],
    )
    defined = in_a_group
    if options.product is Product.OUTER:
        lhs, rhs = jnp.where(in_a_group, lhs, 0), jnp.where(in_a_group, rhs, 0)
        defined = sizes[:, None, None] > 0
    result = (options.provider.function or lax.ragged_dot_general)(
        lhs,
        rhs,
        sizes,
        _DIMENSIONS[options.product],
        precision=lax.Precision.HIGHEST if dtype == jnp.float32 else None,
        preferred_element_type=_result_dtype(operands, options, platform),
    )
    return jnp.where(defined, result, 0).astype(options.out_dtype)


def _result_dtype(operands: Operands, options: Options, platform: str) -> np.dtype:
    if not is_16_bit(operands.lhs):
        return np.dtype(jnp.float32)
    # cuDNN's kernel has no float32 result.
    provider = options.provider
    rounds = platform == "cuda" and provider.may_round and provider.function is None
    keeps = options.out_dtype == operands.lhs.dtype or (rounds and options.out_dtype.itemsize == 4)
    return operands.lhs.dtype if keeps else np.dtype(jnp.float32)
