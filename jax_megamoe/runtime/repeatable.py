"""Arithmetic whose bits do not depend on the program around it.

XLA decides four things by an array's shape and by what it fuses: the order of a sum, whether a
product is rounded before it is added, whether a cast to 16 bits rounds at all, and whether a
function such as exp goes, with a reduction beside it, to a library that has its own. These
functions leave it no choice. For the last, put `rounded` on both sides of the function.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_megamoe.runtime.bits import as_bits

_TERMS_AT_ONCE = 8  # With 16, XLA:CPU would store the terms before it added them.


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
