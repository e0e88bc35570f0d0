"""The grouped products on each instruction set. Operands are small integers, so sums are exact."""

import functools

import jax
import numpy as np
import pytest
from support import number_formats as nf
from support.tolerance import assert_same_bits

import jax_megamoe as mm
from jax_megamoe.ragged import primitive
from jax_megamoe.ragged.operands import Operands, Provider, Update
from jax_megamoe.runtime.tuning import Tuning

BF16, F16, F32 = nf.BF16, np.float16, np.float32
SIZES = np.int32([3, 0, 201, -5, 130, 7])
ROWS, USED_ROWS = 350, 341
GROUP_OF_ROW = np.repeat(np.arange(len(SIZES)), np.maximum(SIZES, 0))
IN_GROUP = np.equal.outer(np.arange(len(SIZES)), GROUP_OF_ROW)

WEIGHTS = {
    "e4m3 in blocks": (nf.E4M3, (128, 128), F32),
    "e4m3 in narrow blocks": (nf.E4M3, (128, 32), F32),
    "e5m2": (nf.E5M2, (1, 32), BF16),
    "mxfp4": (nf.E2M1, (1, 32), nf.E8M0),
    "int4": (nf.INT4, (1, 64), BF16),
    "int8": (np.int8, (1, 256), F16),
}
ZERO_POINTS = {
    "int4 in 32": (nf.INT4, 32),
    "int4 in 128": (nf.INT4, 128),
    "int8 in 32": (np.int8, 32),
    "int8 in 512": (np.int8, 512),
}


def integers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(F32)


def rows_of(width, dtype):
    """Those past the last group are NaN."""
    return np.where(np.arange(ROWS)[:, None] < USED_ROWS, integers(ROWS, width), np.nan).astype(
        dtype
    )


def exact_product(lhs, matrices):
    result = np.zeros((ROWS, matrices.shape[2]), F32)
    for chosen, matrix in zip(IN_GROUP, matrices, strict=True):
        result[:USED_ROWS][chosen] = lhs[:USED_ROWS][chosen].astype(F32) @ matrix
    return result


def product(lhs, rhs, transpose):
    return mm.ragged_dot(
        lhs, rhs, SIZES, transpose_rhs=transpose, preferred_element_type=F32, implementation="cpu"
    )


@jax.jit
def weight_gradient(lhs, dy):
    rhs = np.zeros((len(SIZES), lhs.shape[1], dy.shape[1]), lhs.dtype)
    op = functools.partial(mm.ragged_dot, lhs, group_sizes=SIZES, implementation="cpu")
    return jax.vjp(op, rhs)[1](dy)[0]


@jax.jit
def input_gradient(rhs, dy):
    lhs = np.zeros((ROWS, rhs.shape[2]), dy.dtype)
    op = functools.partial(mm.ragged_dot, transpose_rhs=True, implementation="cpu")
    return jax.vjp(lambda lhs: op(lhs, rhs, SIZES), lhs)[1](dy)[0]


@pytest.mark.parametrize(("k", "n"), [(139, 531), (8, 70), (70, 8), (141, 3)])
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=np.dtype)
def test_floats_of_any_width(dtype, k, n, instruction_set):
    lhs, rhs, dy = rows_of(k, dtype), integers(len(SIZES), k, n), rows_of(n, dtype)
    for transpose, stored in ((False, rhs), (True, rhs.mT)):
        y = product(lhs, stored.astype(dtype), transpose)
        np.testing.assert_array_equal(y, exact_product(lhs, rhs))
    left, right = lhs[:USED_ROWS].astype(F32), dy[:USED_ROWS].astype(F32)
    expected = np.stack([left[chosen].T @ right[chosen] for chosen in IN_GROUP])
    np.testing.assert_array_equal(weight_gradient(lhs, dy), expected.astype(dtype))


@pytest.mark.parametrize("dtype", [BF16, F32], ids=np.dtype)
@pytest.mark.parametrize("name", WEIGHTS)
def test_the_input_gradient_through_quantised_weights(name, dtype, instruction_set):
    """Every scale is a power of two, so each one shows and none causes a rounding."""
    qtype, block, scale_dtype = WEIGHTS[name]
    codes, (n, k) = integers(len(SIZES), 141, 330), (141, 330)
    scales = np.exp2(integers(len(SIZES), -(-n // block[0]), -(-k // block[1])))
    values = codes * scales.repeat(block[0], 1).repeat(block[1], 2)[:, :n, :k]
    rhs, dy = (
        mm.QArray(codes.astype(qtype), scales.astype(scale_dtype), block=block),
        rows_of(n, dtype),
    )
    np.testing.assert_array_equal(input_gradient(rhs, dy), exact_product(dy, values).astype(dtype))


def with_further_grid(name, n, k):
    """Weights with outer scales or zero points, and their values, which are short in bits."""
    qtype, group = {"nvfp4": (nf.E2M1, 16), **ZERO_POINTS}[name]
    codes, grid = integers(len(SIZES), n, k), integers(len(SIZES), n, -(-k // group))
    scales = np.exp2(grid // 3)

    def spread(grid):
        return grid.repeat(group, 2)[..., :k]

    if name == "nvfp4":
        outer = np.exp2(np.arange(len(SIZES), dtype=F32))[:, None, None]
        rhs = mm.QArray(
            codes.astype(qtype), scales.astype(nf.E4M3), block=(1, group), outer_scale=outer
        )
        return rhs, codes * spread(scales) * outer
    zero_points = np.random.default_rng(0).integers(-8, 8, grid.shape)
    leaves = codes.astype(qtype), scales.astype(BF16), zero_points.astype(qtype)
    return mm.QArray(*leaves, block=(1, group)), (codes - spread(zero_points)) * spread(scales)


@pytest.mark.parametrize("k", [12, 330, 1354])
@pytest.mark.parametrize("name", ["nvfp4", *ZERO_POINTS])
def test_outer_scales_and_zero_points_at_any_width(name, k, instruction_set):
    """Each depth ends inside a group, and has an odd number of them."""
    rhs, values = with_further_grid(name, 70, k)
    lhs, dy = rows_of(k, BF16), rows_of(70, F32)
    expected = exact_product(lhs, values.mT)
    np.testing.assert_array_equal(product(lhs, rhs, True), expected)
    in_bytes = mm.QArray(integers(ROWS, k).astype(np.int8), np.full((1, 1), 2, F32))
    np.testing.assert_array_equal(product(in_bytes, rhs, True), 2 * expected)
    np.testing.assert_array_equal(input_gradient(rhs, dy), exact_product(dy, values))


@pytest.mark.parametrize("groups", [130, 131])
def test_zero_points_that_pass_a_vector_of_each_column(groups, instruction_set):
    """With an odd number, every other column starts inside a byte."""
    rhs, values = with_further_grid("int4 in 32", 18, 32 * groups)
    lhs = rows_of(32 * groups, BF16)
    np.testing.assert_array_equal(product(lhs, rhs, True), exact_product(lhs, values.mT))


def test_zero_points_that_end_inside_a_byte_are_refused():
    with pytest.raises(NotImplementedError, match="an even number of 4-bit zero points"):
        product(rows_of(32, BF16), with_further_grid("int4 in 32", 5, 32)[0], True)


def test_int8_rows_may_hold_the_least_code(instruction_set):
    rng = np.random.default_rng(0)
    lhs, rhs = (rng.choice([-128, 127], s).astype(np.int8) for s in ((ROWS, 160), (6, 40, 160)))
    y = product(mm.QArray(lhs, np.ones((1, 1), F32)), mm.QArray(rhs, np.ones((1, 1, 1), F32)), True)
    np.testing.assert_array_equal(y, exact_product(lhs, rhs.mT.astype(F32)))


@pytest.mark.parametrize("n", [8, 136])
def test_chunks_of_rows_give_the_same_bits(n):
    """A chunk holds 192 rows of this depth, and a thread keeps fewer."""
    rng, depth = np.random.default_rng(0), 4096
    lhs, rhs = (rng.standard_normal(s, F32).astype(BF16) for s in ((ROWS, depth), (6, n, depth)))
    last = USED_ROWS - SIZES[-1]
    alone = mm.matmul(
        lhs[last:USED_ROWS], rhs[-1], transpose_w=True, out_dtype=F32, implementation="cpu"
    )
    assert_same_bits(product(lhs, rhs, True)[last:USED_ROWS], alone)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(("dtype", "rank"), [(BF16, 8), (F16, 3), (F32, 130)])
@pytest.mark.parametrize(("transpose", "width"), [(True, 300), (False, 300), (True, 5)])
def test_an_update_is_added_before_the_result_is_rounded(dtype, rank, transpose, width):
    lhs, stack = rows_of(72, dtype), integers(2, len(SIZES), 72, width).astype(dtype)
    factors = integers(len(SIZES), width, rank).astype(dtype)
    update = Update(rows_of(rank, dtype), factors, scale=0.25, main_dtype=np.dtype(F32))
    rhs = stack.swapaxes(2, 3) if transpose else stack
    operands = Operands(lhs, rhs, SIZES, np.int32(1), update)
    y = jax.jit(primitive.dot, static_argnums=(1, 2, 3))(
        operands, transpose, BF16, Provider("ragged_dot", "cpu", Tuning())
    )
    low_rank = exact_product(update.low, factors.swapaxes(1, 2).astype(F32)) / 4
    assert_same_bits(y, (exact_product(lhs, stack[1].astype(F32)) + low_rank).astype(BF16))
