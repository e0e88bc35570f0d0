import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import number_formats as nf

import jax_megamoe as mm

FULL_SCALE = {nf.E4M3: 448, nf.E5M2: 57344, nf.E2M1: 6, np.int8: 127, nf.INT4: 7, "hifloat8": 15}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def numpy_quantize(x, qtype, block, scale_dtype=np.float32):
    """The elements and scales that `quantize` must give, bit for bit."""
    amax = np.abs(x)
    for axis, extent in enumerate((1,) * (x.ndim - len(block)) + block):
        amax = np.maximum.reduceat(amax, range(0, x.shape[axis], extent or x.shape[axis]), axis)
    amax, limit = np.maximum(amax, np.float32(1e-30)), FULL_SCALE[qtype]
    if scale_dtype == nf.E8M0:
        scale = np.exp2(np.ceil(np.log2(amax.astype(np.float64) / limit))).astype(nf.E8M0)
    else:
        scale = (amax * np.float32(1 / limit)).astype(scale_dtype)
    scaled = np.clip(x / nf.expand(scale, x.shape, block).astype(np.float32), -limit, limit)
    if qtype == "hifloat8":
        return nf.to_hifloat8(scaled), scale
    return (np.rint(scaled) if qtype in (np.int8, nf.INT4) else scaled).astype(qtype), scale


def assert_quantizes_as_numpy(x, qtype, block, scale_dtype):
    q = mm.quantize(x, qtype, block, scale_dtype=scale_dtype)
    qvalue, scale = numpy_quantize(x, qtype, block, scale_dtype)
    assert (q.dtype, q.scale.dtype, q.scale.shape) == (qvalue.dtype, scale.dtype, scale.shape)
    np.testing.assert_array_equal(nf.value(q.scale), nf.value(scale))
    np.testing.assert_array_equal(nf.elements(q.qvalue), nf.elements(qvalue))
    np.testing.assert_array_equal(mm.dequantize(q), nf.value(q).astype(np.float32))


@pytest.mark.parametrize(
    ("qtype", "block", "scale_dtype"),
    [
        (nf.E4M3, (1, 128), np.float32),
        (nf.E4M3, (128, 128), nf.BF16),
        (nf.E4M3, (1, 32), nf.E8M0),
        (nf.E5M2, (None, None), np.float32),
        (nf.E2M1, (1, 32), nf.E8M0),
        (np.int8, (None, 1), nf.BF16),
        (nf.INT4, (64, 1), np.float32),
        ("hifloat8", (None,), np.float32),
    ],
)
def test_codes_and_scales_are_numpys(qtype, block, scale_dtype):
    x = normal(2, 130, 200) * np.exp(3 * normal(130, 1))
    assert_quantizes_as_numpy(x, qtype, block, scale_dtype)


def test_e4m3_ties_fall_as_true_division_makes_them():
    # bf16 inputs land on ties often, where a reciprocal or `amax / 448` picks the other code.
    x = normal(512, 1024).astype(nf.BF16).astype(np.float32)
    assert_quantizes_as_numpy(x, nf.E4M3, (1, 128), np.float32)


@pytest.mark.parametrize("examples", [10, pytest.param(300, marks=pytest.mark.long)])
def test_any_shape_and_block_quantizes_as_numpy(examples):
    axis = st.tuples(st.integers(1, 40), st.none() | st.integers(1, 48))

    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(
        st.lists(axis, min_size=1, max_size=3),
        st.sampled_from(list(FULL_SCALE)),
        st.sampled_from([np.float32, nf.BF16, nf.E8M0]),
        st.integers(-25, 25),
    )
    def check(axes, qtype, scale_dtype, magnitude):
        shape, block = zip(*axes, strict=True)
        x = normal(*shape) * np.float32(10.0**magnitude)
        assert_quantizes_as_numpy(x, qtype, block, scale_dtype)

    check()


def test_power_of_two_scales_round_up_and_keep_exact_powers():
    x = np.array([[448], [np.nextafter(np.float32(448), np.inf)], [224], [300]], np.float32)
    q = mm.quantize(x, nf.E4M3, (1, 1), scale_dtype=nf.E8M0)
    np.testing.assert_array_equal(nf.value(q.scale).ravel(), [1, 2, 0.5, 1])


@pytest.mark.parametrize(
    ("qtype", "scale_dtype"),
    [
        (nf.E4M3, np.float32),
        (nf.E2M1, nf.E8M0),
        (nf.E2M1, nf.E4M3),
        (np.int8, nf.BF16),
        ("hifloat8", np.float32),
    ],
)
def test_nan_and_infinity_spoil_their_own_block_only(qtype, scale_dtype):
    clean = normal(5, 4096)  # Rows long enough for XLA's vectorised reductions.
    clean[3, 0], clean[4] = 10, 0  # An outer scale follows the largest finite block.
    x = clean.copy()
    x[0, 1], x[1, 4095], x[2, 77] = np.nan, np.inf, -np.inf
    got, expected = (
        np.asarray(mm.dequantize(mm.quantize(a, qtype, (1, None), scale_dtype=scale_dtype)))
        for a in (x, clean)
    )
    assert not np.isfinite(got[:3]).any()
    np.testing.assert_array_equal(got[3:], expected[3:])
    np.testing.assert_array_equal(got[4], 0)


def test_e8m0_bytes_0_and_255():
    scale = np.array([[0], [255]], np.uint8).view(nf.E8M0)
    got = np.asarray(mm.dequantize(mm.QArray(np.full((2, 32), 4, nf.E4M3), scale)))
    assert got[0, 0] in (0, 2.0**-125)
    assert np.isnan(got[1]).all()


@pytest.mark.parametrize(
    ("shape", "block", "grid"),
    [((0, 256), (1, 128), (0, 2)), ((4, 0), (1, 128), (4, 0)), ((0, 3), (None, 1), (1, 3))],
)
def test_empty_arrays(shape, block, grid):
    q = mm.quantize(np.zeros(shape, np.float32), nf.E4M3, block)
    assert (q.scale.shape, mm.dequantize(q).shape) == (grid, shape)


def test_zero_points_are_subtracted_without_wrapping():
    qvalue = np.array([[-128, 127], [5, 6], [7, 8]], np.int8)
    scale = np.array([[2, 4], [1, 0.5]], np.float32)
    q = mm.QArray(qvalue, scale, np.array([[127, -128]], np.int8), block=(2, 1))
    got = mm.dequantize(q, jnp.bfloat16)
    assert got.dtype == jnp.bfloat16
    np.testing.assert_array_equal(nf.value(got), [[-510, 1020], [-244, 536], [-120, 68]])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("qtype", "block"), [(nf.E4M3, (32, 32)), ("hifloat8", (None, 1))])
def test_sharded_arrays_stay_sharded(axis_type, qtype, block):
    mesh = jax.make_mesh((2,), ("tp",), (axis_type,), devices=jax.devices("cpu")[:2])
    x, sharding = normal(128, 48), NamedSharding(mesh, P("tp", None))
    got = mm.dequantize(mm.quantize(jax.device_put(x, sharding), qtype, block))
    assert got.sharding.is_equivalent_to(sharding, 2)
    np.testing.assert_array_equal(got, mm.dequantize(mm.quantize(x, qtype, block)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"qtype": jnp.float16}, TypeError, "qtype must be one of .* got float16"),
        ({"qtype": "nf4"}, TypeError, "got nf4"),
        ({"block": 128}, TypeError, "block must be a tuple"),
        ({"block": (1, 0)}, ValueError, "must be positive"),
        ({"block": (2, 1, 32)}, ValueError, "more axes than the array"),
        ({"scale_dtype": jnp.float16}, TypeError, "scale_dtype .* got float16"),
        ({"x": np.ones((2, 2), np.int32)}, TypeError, "x must be a float array; got int32"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        mm.quantize(**{"x": normal(2, 32), "qtype": nf.E4M3, "block": (1, 32), **changes})


@pytest.mark.parametrize("name", ["int4", "mxfp4", "nvfp4", "int8", "fp8", "int4_1x128_bf16_zp"])
def test_a_format_by_its_name_rounds_as_the_experts_do(name):
    w = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
    ours, theirs = mm.quantize(w, name), mm.Experts(w, w, w).quantize(name).up
    assert (ours.dtype, ours.block) == (theirs.dtype, theirs.block)
    np.testing.assert_array_equal(mm.dequantize(ours), mm.dequantize(theirs))


@pytest.mark.parametrize(
    ("shape", "qtype", "options", "error", "message"),
    [
        ((2, 32), jnp.int4, {}, TypeError, "without a block, qtype must name a whole format"),
        ((2, 32), "int4", {"scale_dtype": jnp.float32}, TypeError, "no scale_dtype"),
        ((2, 32), "int3", {}, ValueError, "format must be one of"),
        ((32,), "fp8", {}, ValueError, "more axes than the array"),
    ],
)
def test_a_call_without_a_block_must_name_a_format(shape, qtype, options, error, message):
    with pytest.raises(error, match=message):
        mm.quantize(jnp.ones(shape), qtype, **options)
