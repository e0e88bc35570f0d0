"""The RMS norms that some models put inside their MoE block."""

import jax.numpy as jnp
from jax import Array, lax

from jax_megamoe.layers.moe.config import MoEConfig
from jax_megamoe.layers.state import Arrays


def normed(config: MoEConfig, arrays: Arrays, place: str, x: Array) -> Array:
    """`x` through the norm at `place`, in float32, or unchanged if the block has none there."""
    if place not in config.norms:
        return x
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + config.norm_eps)
    scale = arrays[f"{place}_norm"].astype(jnp.float32)
    return (wide * lax.broadcast_to_rank(scale, x.ndim)).astype(x.dtype)
