"""`mm.matmul` against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.implementations import ALL
from support.matmul_cases import BF16, F16, F32, FORMATS, Case, formats_on
from support.tolerance import assert_same_bits

import jax_megamoe as mm

every_implementation = pytest.mark.parametrize("implementation", ALL)


@pytest.mark.parametrize("transpose_w", [False, True])
@pytest.mark.parametrize(("form", "implementation"), formats_on(ALL))
def test_every_format(form, transpose_w, implementation):
    # Every axis ends in a short block and a short tile.
    rows = (2, 67) if transpose_w else 21
    case = Case.random(form, rows, 272, 144, transpose_w=transpose_w, terms="bias")
    case.assert_matches(case.matmul(implementation, out_dtype=F32), implementation)


@every_implementation
@pytest.mark.parametrize(
    ("form", "rows", "out_dtype", "expected"),
    [
        ("fp16", 1, None, F16),
        ("fp16", (), BF16, BF16),
        ("int8 weights per channel", 1, None, BF16),
        ("e4m3 per token", (), None, BF16),
        ("e4m3 in blocks", (1, 2, 3), F16, F16),
    ],
)
def test_result_dtype_and_any_leading_axes(form, rows, out_dtype, expected, implementation):
    case = Case.random(form, rows, 16, 16)
    got = case.matmul(implementation, out_dtype=out_dtype)
    assert got.dtype == expected
    case.assert_matches(got, implementation)


@every_implementation
def test_int8_products_are_exact(implementation):
    # The sum climbs past 2**24, where float32 loses the odd terms, and comes back down.
    rng, one = np.random.default_rng(0), np.ones((1, 1), F32)
    x = rng.integers(120, 128, (3, 4096)).astype(np.int8)
    w = rng.integers(120, 128, (16, 4096)).astype(np.int8)
    w[:, 2048:] *= -1
    case = Case(mm.QArray(x, one), mm.QArray(w, one), transpose_w=True)
    got = case.matmul(implementation, out_dtype=F32)
    np.testing.assert_array_equal(got, x.astype(np.int64) @ w.T.astype(np.int64))


@every_implementation
def test_an_int8_sum_too_long_for_int32_does_not_wrap(implementation):
    x = mm.QArray(np.full((16, 2**17), -128, np.int8), np.ones((1, 1), F32))
    got = Case(x, x, transpose_w=True).matmul(implementation, out_dtype=F32)
    np.testing.assert_array_equal(got, 2.0**31)


@every_implementation
@pytest.mark.parametrize("form", ["bf16", "e4m3 in blocks", "int8"])
@pytest.mark.parametrize(("m", "k", "n"), [(0, 32, 16), (4, 0, 16), (4, 32, 0)])
def test_empty_axes(m, k, n, form, implementation):
    case = Case.random(form, m, k, n, terms="bias")
    got = case.matmul(implementation, out_dtype=F32)
    np.testing.assert_array_equal(got, np.broadcast_to(case.bias, (m, n)), strict=True)


@every_implementation
def test_scales_of_zero_or_far_apart(implementation):
    case = Case.random("e4m3 in blocks", 4, 384, 256, transpose_w=True)
    case.w.scale[:] = [[0, 1e-20, 1], [1e6, 0, 1e-6]]
    case.x.scale[0], case.x.scale[1] = 0, 1e6
    case.assert_matches(case.matmul(implementation, out_dtype=F32), implementation)


@every_implementation
@pytest.mark.parametrize("form", ["mxfp8", "mxfp4"])
def test_e8m0_bytes_0_and_255(form, implementation):
    case = Case.random(form, 3, 64, 16)
    case.x.scale.view(np.uint8)[:2] = [0, 0], [127, 255]
    got = np.asarray(case.matmul(implementation, out_dtype=F32))
    assert abs(got[0]).max() < 2.0**-115
    assert np.isnan(got[1]).all()
    Case(jax.tree.map(lambda leaf: leaf[2], case.x), case.w).assert_matches(got[2], "reference")


@every_implementation
@pytest.mark.parametrize("form", ["bf16", "int8 weights in groups of 128"])
def test_nan_in_one_row_changes_no_other(form, implementation):
    case = Case.random(form, 5, 144, 16)
    call = jax.jit(lambda x, w: mm.matmul(x, w, implementation=implementation))
    clean = np.asarray(call(case.x, case.w))
    spoiled = case.x.copy()
    spoiled[1, 140] = np.nan
    got = np.asarray(call(spoiled, case.w))
    assert np.isnan(got[1].astype(F32)).all()
    assert_same_bits(np.delete(got, 1, 0), np.delete(clean, 1, 0))


@pytest.mark.parametrize("forms", [(F32, F32), (BF16, F32), (F32, FORMATS["mxfp4"][1])])
def test_float32_and_odd_shapes_take_the_reference(forms):
    case = Case.random(forms, 3, 37, 5, terms="bias")
    got = mm.matmul(case.x, case.w, bias=case.bias)
    assert got.dtype == forms[0]
    case.assert_matches(got, "reference")


def test_strict_promotion_and_column_major_inputs():
    case = Case.random("int8", 3, 32, 16, terms="bias")
    w = jax.tree.map(np.asfortranarray, case.w)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = mm.matmul(case.x, w, bias=case.bias, out_dtype=jnp.float32)
    case.assert_matches(got, "reference")
