"""One or two int8 rows are multiplied in the order of memory. They must get the bits of many."""

import functools

import jax
import numpy as np
import pytest
from support import number_formats as nf
from support.matmul_cases import BF16, BLOCK, F16, F32, INT8, LINE, MX4, TILE, Case, Quantized
from support.tolerance import assert_same_bits

import jax_megamoe as mm

ROWS = Quantized(INT8, TILE)
WEIGHTS = {
    "int4": Quantized(nf.INT4, (1, 32), BF16),
    "int4 in groups of 64": Quantized(nf.INT4, (1, 64), F16),
    "int4 in groups of 256": Quantized(nf.INT4, (1, 256)),
    "mxfp4": MX4,
    "int8": Quantized(INT8, LINE),
    "int8 in groups of 32": Quantized(INT8, (1, 32), F16),
    "int8 in blocks": Quantized(INT8, BLOCK),
}


@jax.jit
def product(x, w):
    return mm.matmul(x, w, transpose_w=True, out_dtype=F32, implementation="cpu")


def assert_few_rows_get(expected, x, w):
    for count in (1, 2):
        few = jax.tree.map(lambda leaf, count=count: leaf[-count:], x)
        assert_same_bits(product(few, w), expected[-count:])


@functools.cache
def case_of(name, k, n):
    return Case.random((ROWS, WEIGHTS[name]), 5, k, n, transpose_w=True)


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize(
    ("k", "n"),
    [(128, 4), (1058, 262), (8192 + 448, 132)],
    ids=["one turn", "tails of both axes", "two parts of the depth"],
)
def test_few_rows_get_the_bits_of_many(name, k, n, instruction_set):
    case = case_of(name, k, n)
    y = np.asarray(product(case.x, case.w))
    case.assert_matches(y, "cpu")
    assert_few_rows_get(y, case.x, case.w)


@pytest.mark.parametrize("group", [32, 128])
@pytest.mark.parametrize(
    ("dtype", "extremes"), [(nf.INT4, (-8, 7)), (nf.E2M1, (-6, 6)), (INT8, (-128, 127))]
)
@pytest.mark.parametrize("least", [-127, -128])
def test_no_sum_saturates(dtype, extremes, group, least, instruction_set):
    """AVX2 adds products in 16 bits for as long as it can, and cannot negate -128."""
    rows = np.repeat(np.array([[1], [127], [127], [least]], INT8), 512, axis=1)
    codes = np.repeat(np.resize(extremes, (8, 1)), 512, axis=1)
    x = mm.QArray(rows, np.ones((4, 4), F32), block=TILE)
    w = mm.QArray(
        codes.astype(F32).astype(dtype), np.ones((8, 512 // group), F32), block=(1, group)
    )
    exact = (rows.astype(int) @ codes.T).astype(F32)
    assert_same_bits(product(x, w), exact)
    assert_few_rows_get(exact, x, w)


def test_a_nan_scale_spoils_its_own_column_alone(instruction_set):
    """Scales are read a vector at a time, past the end of their column."""
    scales = np.ones((16, 4), F32)
    scales[1::2, 0] = np.nan
    x = mm.QArray(np.ones((1, 128), INT8), np.ones((1, 1), F32))
    y = product(x, mm.QArray(np.ones((16, 128), nf.INT4), scales, block=(1, 32)))
    np.testing.assert_array_equal(y, np.tile([128, np.nan], (1, 8)))


@pytest.mark.parametrize("format", ["int4", "mxfp4", "int8"])
def test_matmul_gives_the_kernel_int8_rows_and_the_codes_as_they_lie(format):
    w = mm.quantize(np.ones((1024, 1024), F32), format)
    call = jax.jit(functools.partial(mm.matmul, transpose_w=True, compute_dtype=INT8))
    lowered = call.lower(np.ones((1, 1024), F32), w)
    (kernel_call,) = (line for line in lowered.as_text().splitlines() if "matmul_cpu" in line)
    assert ": (tensor<1x1024xi8>" in kernel_call
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 32 << 10
