"""Arithmetic whose bits do not depend on the program around it.

XLA decides four things by an array's shape and by what it fuses: the order of a sum, whether a
product is rounded before it is added, whether a cast to 16 bits rounds at all, and which of
its several versions of exp or tanh it takes. These functions leave it no choice.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_megamoe.runtime.bits import as_bits

_TERMS_AT_ONCE = 8  # With 16, XLA:CPU would store the terms before it added them.
_MOST_OF_LN2 = 355 / 512  # So short that its product with any exponent is exact.


@jax.custom_jvp
def rounded(x: Array) -> Array:
    """`x`, which the compiler cannot merge with the operations that use it.

    A barrier would not do, since XLA:CPU fuses across one. So the bits pass through an integer
    minimum, which only turns one NaN into another.
    """
    if x.dtype.itemsize == 1:  # These have no NaN to spare, and nothing is computed in them.
        return lax.optimization_barrier(x)
    bits = as_bits(x)
    limit = bits.dtype.type(jnp.iinfo(bits.dtype).max - 1)
    return lax.bitcast_convert_type(lax.min(bits, limit), x.dtype)


@rounded.defjvp
def _rounded_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return rounded(*primals), tangents[0]


def in_float32(x: ArrayLike) -> Array:
    """`x` with the rounding that made it."""
    return rounded(x if isinstance(x, Array) else jnp.asarray(x, jnp.float32)).astype(jnp.float32)


def scaled(x: Array, factor: ArrayLike) -> Array:
    """`x * factor` in float32, rounded once. A factor with fewer axes lacks the leading ones."""
    return rounded(in_float32(x) * lax.broadcast_to_rank(in_float32(factor), x.ndim))


@jax.custom_jvp
def exp(x: Array) -> Array:
    """In float32, as a power of two times the Taylor series of what is left."""
    x = jnp.clip(in_float32(x), -110, 110)  # Beyond these, the result is 0 or infinite.
    power = jnp.round(scaled(x, 1 / math.log(2)))
    left = rounded(x - scaled(power, _MOST_OF_LN2)) - scaled(power, math.log(2) - _MOST_OF_LN2)
    result = _polynomial(left, [1 / math.factorial(order) for order in range(8)])
    whole = power.astype(jnp.int32)
    for half in (whole >> 1, whole - (whole >> 1)):  # Each half is an exponent of float32.
        result = scaled(result, lax.bitcast_convert_type((half + 127) << 23, jnp.float32))
    return result


exp.defjvps(lambda dx, result, x: dx * result)


@jax.custom_jvp
def softplus(x: Array) -> Array:
    return rounded(jnp.maximum(x, 0) + rounded(jnp.log1p(exp(-jnp.abs(x)))))


softplus.defjvps(lambda dx, result, x: dx * jax.nn.sigmoid(x))


@jax.custom_jvp
def sigmoid(x: Array) -> Array:
    return rounded(1 / rounded(1 + exp(-x)))


sigmoid.defjvps(lambda dx, result, x: dx * result * (1 - result))


@jax.custom_jvp
def tanh(x: Array) -> Array:
    """Near 0 it is its series, since the difference would cancel."""
    series = scaled(x, _polynomial(scaled(x, x), [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835]))
    small = exp(-2 * jnp.abs(x))
    ratio = scaled(1 - small, 1 / rounded(1 + small))
    return jnp.where(jnp.abs(x) < 0.25, series, jnp.copysign(ratio, x))


tanh.defjvps(lambda dx, result, x: dx * (1 - result * result))


def _polynomial(x: Array, coefficients: list[float]) -> Array:
    """The constant term comes first."""
    result = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = scaled(result, x) + coefficient
    return result


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def ordered_sum(terms: Array, axis: int = -1) -> Array:
    """The sum in float32, in an order that depends only on the length of `axis`, which is kept."""
    terms = jnp.moveaxis(in_float32(terms), axis, -1)
    while terms.shape[-1] > _TERMS_AT_ONCE:
        terms = _partial_sums(terms)
    return jnp.moveaxis(rounded(_add_runs(terms, terms.shape[-1])), -1, axis)


@ordered_sum.defjvp
def _ordered_sum_jvp(axis: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return ordered_sum(primals[0], axis), tangents[0].astype(jnp.float32).sum(axis, keepdims=True)


def _partial_sums(terms: Array) -> Array:
    """A sixteenth as many terms, which are stored, so that no one thread adds a whole row."""
    *leading, count = terms.shape
    padding = [(0, 0)] * len(leading) + [(0, -count % (2 * _TERMS_AT_ONCE))]
    sums = rounded(_add_runs(jnp.pad(terms, padding), _TERMS_AT_ONCE))
    # Two terms have one sum in any order. A reduction ends a fusion on a CPU, a barrier on a GPU.
    return lax.optimization_barrier(sums.reshape(*leading, 2, sums.shape[-1] // 2).sum(axis=-2))


def _add_runs(terms: Array, count: int) -> Array:
    return functools.reduce(lax.add, jnp.split(terms, count, axis=-1))
