"""mm.ragged_dot and its two gradients, against float64, on every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracle, tolerance
from support.bounded import Bounded, product
from support.implementations import ALL, NATIVE, SM90
from support.moe_cases import to_numpy

import jax_megamoe as mm
from jax_megamoe.runtime import configs, interpreter
from jax_megamoe.runtime.tuning import tuned

BF16, F16, F32, E4M3 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn
SIZES = np.array([0, 1, 63, 64, 0, 131, 7, 0], np.int32)

everywhere = pytest.mark.parametrize("implementation", [*ALL, "xla"])
either_layout = pytest.mark.parametrize("transpose", [False, True], ids=["kn", "nk"])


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


def check(implementation, lhs, rhs, sizes, transpose=False, out=None):
    rows = lhs.dtype.name if lhs.dtype != jnp.int8 else "bfloat16"
    arithmetic = tolerance.of(implementation, rows).arithmetic
    a, b = Bounded.exactly(oracle.values(lhs)), Bounded.exactly(oracle.values(rhs))
    if isinstance(rhs, mm.QArray) and rows in ("bfloat16", "float16"):
        b = oracle.ROUNDINGS[rows].codes(b, arithmetic)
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


def floats(transpose, k=136, n=264, rows=280, groups=8, dtype=BF16):
    shape = (groups, n, k) if transpose else (groups, k, n)
    return draw(rows, k, dtype=dtype), draw(*shape, dtype=dtype)


@everywhere
@either_layout
@pytest.mark.parametrize(("dtype", "out"), [(BF16, None), (F16, F32)], ids=["bf16", "f16 to f32"])
def test_the_three_products(implementation, transpose, dtype, out):
    y, dlhs, drhs = check(implementation, *floats(transpose, dtype=dtype), SIZES, transpose, out)
    assert (y.dtype, dlhs.dtype, drhs.dtype) == (out or dtype, dtype, dtype)
    assert not y[SIZES.sum() :].any() and not drhs[SIZES == 0].any()


@pytest.mark.parametrize("implementation", ["cpu", "xla", "reference"])
@pytest.mark.parametrize(("left", "right"), [(F32, F32), (BF16, F32), (F32, BF16)])
def test_float32_and_any_width(implementation, left, right):
    lhs, rhs = floats(False, k=37, n=5, dtype=F32)
    check(implementation, lhs.astype(BF16).astype(left), rhs.astype(right), SIZES)


@pytest.mark.parametrize("implementation", NATIVE)
@pytest.mark.parametrize(("k", "n"), [(8, 72), (72, 8)])
def test_an_adapters_widths(implementation, k, n):
    check(implementation, *floats(True, k, n), SIZES, True)


QUANTISED = {
    "fp8": (E4M3, (128, 128), {}),
    "mxfp4": (jnp.float4_e2m1fn, (1, 32), {"scale_dtype": jnp.float8_e8m0fnu}),
    "int4": (jnp.int4, (1, 64), {"scale_dtype": BF16}),
    "int8": (jnp.int8, (1, None), {}),
}


def quantised(name, groups=8, n=200, k=160):
    qtype, block, options = QUANTISED[name]
    weights = draw(groups, n, k, dtype=F32) * np.exp2(draw(groups, n, 1, dtype=F32))
    return to_numpy(mm.quantize(weights, qtype, block, **options))


@everywhere
@pytest.mark.parametrize("name", QUANTISED)
def test_frozen_quantised_weights(implementation, name):
    dtype = F16 if name == "int8" else BF16
    check(implementation, draw(280, 160, dtype=dtype), quantised(name), SIZES, True)


@everywhere
def test_block_fp8_on_both_sides(implementation):
    lhs = to_numpy(mm.quantize(draw(280, 160) * np.exp2(draw(280, 1)), E4M3, (1, 128)))
    (y,) = check(implementation, lhs, quantised("fp8"), SIZES, True)
    assert y.dtype == BF16


def test_any_other_pair_is_right_by_default():
    lhs = to_numpy(mm.quantize(draw(280, 136), jnp.int8, (1, 32)))
    rhs = to_numpy(mm.quantize(floats(False)[1], jnp.int8, (None, 1)))
    check("reference", lhs, rhs, SIZES, out=F32)
    tolerance.assert_same_bits(
        *(mm.ragged_dot(lhs, rhs, SIZES, implementation=i) for i in (None, "reference"))
    )


any_sizes = pytest.mark.parametrize(
    "sizes",
    [[0, 0, 0], [40, 0, 0], [-5, 7, -(2**31)], [30, 30, 30], [2**31 - 1, 2**31 - 1, 5]],
    ids=str,
)


@everywhere
@any_sizes
def test_any_sizes_stay_inside_the_operands(implementation, sizes):
    check(implementation, *floats(False, 16, 24, 40, 3), np.array(sizes, np.int32))


@pytest.mark.parametrize("implementation", NATIVE)
@any_sizes
@pytest.mark.parametrize("name", ["fp8", "int4"])
def test_any_sizes_stay_inside_the_scales(implementation, sizes, name):
    lhs = draw(40, 160)
    if name == "fp8":
        lhs = to_numpy(mm.quantize(lhs, E4M3, (1, 128)))
    check(implementation, lhs, quantised(name, 3, n=24), np.array(sizes, np.int32), True)


@pytest.mark.parametrize("implementation", ALL)
def test_nan_stays_in_its_group(implementation):
    (lhs, rhs), dy = floats(False), draw(280, 264)
    clean = run(implementation, lhs, rhs, SIZES, dy)
    spoiled = np.r_[1:64, SIZES.sum() : 280]  # Group 2, and the rows past the last.
    lhs[spoiled] = dy[spoiled] = rhs[[0, 2, 7]] = np.nan
    others = np.setdiff1d(np.arange(280), np.r_[1:64])
    kept = others, others, [0, 1, 3, 4, 5, 6, 7]
    for a, b, index in zip(run(implementation, lhs, rhs, SIZES, dy), clean, kept, strict=True):
        tolerance.assert_same_bits(a[index], b[index])


@pytest.mark.parametrize("implementation", NATIVE)
def test_a_rows_bits_do_not_depend_on_its_group(implementation):
    lhs, rhs = floats(True)
    op = functools.partial(mm.ragged_dot, transpose_rhs=True, implementation=implementation)
    alone = op(lhs[200:202], rhs, np.array([0, 0, 0, 0, 0, 2, 0, 0]))
    tolerance.assert_same_bits(alone, op(lhs, rhs, SIZES)[200:202])


@pytest.mark.parametrize("implementation", SM90)
def test_every_config_and_schedule_gives_the_same_bits(implementation):
    arguments = (*floats(False), SIZES, draw(280, 264))
    expected = run(implementation, *arguments)
    for seed, variant in enumerate(configs.names(implementation, "ragged_dot"), 1):
        with tuned(variant=variant), interpreter.schedule(seed, num_sms=seed):
            jax.tree.map(tolerance.assert_same_bits, run(implementation, *arguments), expected)


@pytest.mark.parametrize("implementation", NATIVE)
@pytest.mark.parametrize("spoiled", [False, True], ids=["in range", "negative and huge"])
def test_a_thousand_groups(implementation, spoiled):
    sizes = np.random.default_rng(0).poisson(0.1, 1024).astype(np.int32)
    if spoiled:
        sizes[::7], sizes[700:] = -(2**31), 2**31 - 1
    check(implementation, *floats(False, 8, 8, 120, 1024), sizes, out=F32)
