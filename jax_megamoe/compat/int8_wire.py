"""The all-reduce that `comm_quant_scale_1` and `comm_quant_scale_2` ask for, which sends int8."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_megamoe.quant.constant import constant
from jax_megamoe.runtime import axes

_NO_GRADIENT = (
    "the comm_quant scales round the sum to int8, so the gradient through it would be zero. To "
    "train, leave them out, or use matmul_all_reduce with compute_dtype and wire_dtype. If no "
    "gradient is wanted, apply jax.lax.stop_gradient to the arguments."
)


def all_reduce(
    partial: jax.Array, first: jax.Array, second: jax.Array, names: axes.Axes
) -> jax.Array:
    """`round(sum(round(partial / first)) * first / second) * second`, for `[m, n]` and `[1, n]`."""
    m, n = partial.shape
    num_ranks = axes.count_ranks(names)
    first, second = first.astype(jnp.float32), second.astype(jnp.float32)
    padded = jnp.pad(_to_int8(partial / first), ((0, -m % num_ranks), (0, 0)))
    shares = padded.reshape(num_ranks, padded.shape[0] // num_ranks, n)
    total = lax.all_to_all(shares, names, 0, 0).sum(0, jnp.int32).astype(jnp.float32)
    whole = lax.all_gather(_to_int8(total * first / second), names, tiled=True, to="invarying")
    return whole[:m].astype(jnp.float32) * second


def _to_int8(x: jax.Array) -> jax.Array:
    return jnp.clip(jnp.round(constant(x, _NO_GRADIENT)), -128, 127).astype(jnp.int8)
