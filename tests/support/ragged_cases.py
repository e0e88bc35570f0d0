"""Operands for mm.ragged_dot, and the check of its three products against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_megamoe as mm
from support import oracle, tolerance
from support.bounded import Bounded, product
from support.moe_cases import to_numpy
from support.quantisers import QUANTISERS

BF16, F16, F32, E4M3 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn

QUANTISED = {
    "fp8": lambda w: mm.quantize(w, E4M3, (128, 128)),
    "mxfp4": lambda w: mm.quantize(w, jnp.float4_e2m1fn, (1, 32), scale_dtype=jnp.float8_e8m0fnu),
    "int4": lambda w: mm.quantize(w, jnp.int4, (1, 64), scale_dtype=BF16),
    "int8": lambda w: mm.quantize(w, jnp.int8, (1, None)),
    **QUANTISERS,
}


def quantised(name, groups=8, n=200, k=160):
    weights = draw(groups, n, k, dtype=F32) * np.exp2(draw(groups, n, 1, dtype=F32))
    return to_numpy(QUANTISED[name](weights))


def draw(*shape, dtype=BF16):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def run(implementation, lhs, rhs, sizes, dy, transpose=False, out=None):
    """The result, and the gradient of each float operand."""
    options = {"transpose_rhs": transpose, "preferred_element_type": out}
    op = functools.partial(mm.ragged_dot, implementation=implementation, **options)

    @jax.jit
    def both(lhs, rhs, sizes, dy):
        if isinstance(lhs, mm.QArray):
            return (op(lhs, rhs, sizes),)
        trained = (lhs,) if isinstance(rhs, mm.QArray) else (lhs, rhs)
        y, pull_back = jax.vjp(lambda lhs, rhs=rhs: op(lhs, rhs, sizes), *trained)
        return y, *pull_back(dy.astype(y.dtype))

    return to_numpy(both(lhs, rhs, sizes, dy))


def check(implementation, lhs, rhs, sizes, transpose=False, out=None, least_error=0):
    rows = lhs.dtype.name if lhs.dtype != jnp.int8 else "bfloat16"
    arithmetic = tolerance.of(implementation, rows).arithmetic
    arithmetic = arithmetic._replace(accumulator=max(arithmetic.accumulator, least_error))
    a, b = Bounded.exactly(oracle.values(lhs)), Bounded.exactly(oracle.values(rhs))
    if isinstance(rhs, mm.QArray) and rows in ("bfloat16", "float16"):
        b = oracle.decoded(rhs, rows, arithmetic)
    # A sum across the groups of scales needs each weight decoded, on the CPU kernel too.
    decoding = 2**-8 * (implementation == "cpu" and isinstance(rhs, mm.QArray))
    dy = draw(len(a.value), rhs.shape[1 if transpose else 2])
    y, da, db = Bounded.zeros(dy.shape), Bounded.zeros(lhs.shape), Bounded.zeros(rhs.shape)
    ends = np.minimum(np.maximum(sizes.astype(int), 0).cumsum(), len(dy))
    for group, (begin, end) in enumerate(zip([0, *ends], ends, strict=False)):
        own, matrix = np.arange(begin, end), b[group].T if transpose else b[group]
        cotangent = Bounded.exactly(dy[own])
        y.add_at(own, product(a[own], matrix, arithmetic))
        da.add_at(own, product(cotangent, matrix.widened(decoding).T, arithmetic))
        outer = product(a[own].T, cotangent, arithmetic)
        db.add_at(group, outer.T if transpose else outer)
    actual = run(implementation, lhs, rhs, sizes, dy, transpose, out)
    for array, expected in zip(actual, (y, da, db), strict=False):
        tolerance.assert_elements_within(array, expected)
    return actual
