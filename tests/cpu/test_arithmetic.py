"""Each conversion in the kernel, seen through a layer built so that all else is exact."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import oracle
from support.moe_cases import Case
from support.tolerance import assert_same_bits

import jax_megamoe as mm

pytestmark = pytest.mark.usefixtures("instruction_set")

FP8 = jnp.float8_e4m3fn
WIDTH = 128
IDENTITY = np.eye(WIDTH, dtype=np.float32)[None]
FINITE_CODES = np.setdiff1d(np.arange(256), [0x7F, 0xFF]).astype(np.uint8).view(FP8)


def unscaled(values, block=(128, 128)):
    scale = np.ones((*values.shape[:-2], -(-values.shape[-2] // block[0]), 1), np.float32)
    return mm.QArray(values.astype(FP8), scale, block=block)


def through_down(x, down=IDENTITY):
    """`x @ down.T`: a gate of 32 has sigmoid 1, and the routing weight undoes the 32."""
    matrices = map(unscaled, (0 * IDENTITY, IDENTITY, down))
    experts = mm.Experts(*matrices, gate_bias=np.full((1, WIDTH), 32, np.float32))
    ids = np.zeros((x.shape[0], 1), np.int32)
    return Case(x, ids, np.full(ids.shape, 1 / 32, np.float32), experts).run("cpu").astype(float)


# Few rows take another decoder than many.
@pytest.mark.parametrize("rows", [4, WIDTH])
def test_every_finite_weight_code_is_exact_in_every_position(rows):
    down = np.random.default_rng(0).permutation(np.resize(FINITE_CODES, WIDTH * WIDTH))
    down = down.reshape(1, WIDTH, WIDTH)
    got = np.concatenate([through_down(x, down) for x in IDENTITY.reshape(-1, rows, WIDTH)])
    np.testing.assert_array_equal(got, down[0].T.astype(float))


@pytest.mark.parametrize("rows", [4, WIDTH])
def test_a_nan_weight_spoils_its_own_column_alone(rows):
    down = np.zeros((1, WIDTH, WIDTH), np.uint8)
    columns = np.arange(0, WIDTH, 3)
    down[0, columns, columns * 7 % WIDTH] = np.resize([0x7F, 0xFF], len(columns))
    expected = np.zeros((rows, WIDTH))
    expected[:, columns] = np.nan
    np.testing.assert_array_equal(through_down(IDENTITY[0, :rows], down.view(FP8)), expected)


def rows_led_by_448(values):
    """Each row's scale is then 1."""
    rows = np.resize(values, (-(-len(values) // (WIDTH - 1)), WIDTH - 1))
    return np.insert(rows, 0, 448, axis=1)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_every_token_value_rounds_to_nearest_even(dtype):
    largest = np.array(448, dtype).view(np.uint16)
    sizes = np.arange(largest + 1, dtype=np.uint16).view(dtype)
    x = rows_led_by_448(np.concatenate([sizes, -sizes]))
    np.testing.assert_array_equal(through_down(x), oracle.round_to_e4m3(x.astype(float)))


def test_int8_rows_round_to_nearest_even_and_meet_the_largest_weights():
    """Pairs of the largest products would saturate a sum in 16 bits."""
    identity, scale = IDENTITY.astype(np.int8), np.ones((1, WIDTH, 1), np.float32)
    down = np.random.default_rng(0).choice([-128, 127], identity.shape).astype(np.int8)
    matrices = (mm.QArray(w, scale, block=(1, None)) for w in (0 * identity, identity, down))
    experts = mm.Experts(*matrices, gate_bias=np.full((1, WIDTH), 32, np.float32))
    x = np.resize(np.arange(-254, 255) / 2, (8, WIDTH)).astype(np.float32)
    x[:, 0], x[-2], x[-1] = 127, 127, -127
    ids = np.zeros((len(x), 1), np.int32)
    case = Case(x, ids, np.full(ids.shape, 1 / 32, np.float32), experts, compute_dtype=np.int8)
    np.testing.assert_array_equal(case.run("cpu"), oracle.round_to_bf16(np.rint(x) @ down[0].T))


def test_every_finite_token_code_is_exact():
    x = rows_led_by_448(FINITE_CODES)
    np.testing.assert_array_equal(through_down(unscaled(x, (1, 128))), x.astype(float))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16, FP8])
def test_a_non_finite_token_spoils_itself_alone(dtype):
    x = IDENTITY[0].copy()
    x[[3, 4, 5, 6], [0, 37, 90, 127]] = np.nan, -np.nan, np.inf, -np.inf
    y = through_down(unscaled(x, (1, 128)) if dtype == FP8 else x.astype(dtype))
    assert not np.isfinite(y[3:7]).any()
    others = np.r_[:3, 7:WIDTH]
    np.testing.assert_array_equal(y[others], x[others])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_results_round_once_to_nearest_even(dtype):
    """The result is a routing weight times a power of two, from below f16's range to above it."""
    powers = (2.0 ** np.linspace(-28, 17, WIDTH).round() * np.resize([1, -1], WIDTH))[None]
    zeros = unscaled(0 * IDENTITY)
    experts = mm.Experts(zeros, zeros, zeros, down_bias=powers.astype(np.float32))
    weights = np.append(1 + np.arange(4096) / 4096, [np.inf, np.nan]).astype(np.float32)[:, None]
    x, ids = np.zeros((len(weights), WIDTH), dtype), np.zeros(weights.shape, np.int32)
    y = Case(x, ids, weights, experts).run("cpu")
    with np.errstate(over="ignore"):
        assert_same_bits(y[:-1], (weights[:-1] * powers).astype(np.float32).astype(dtype))
    assert np.isnan(y[-1].astype(float)).all()


@pytest.mark.parametrize(
    "activation", [mm.SwiGLU(), mm.SwiGLU(7, 1.702, 1), mm.GeGLU(), mm.SiTU()], ids=repr
)
def test_activations_are_right_to_bf16_from_tiny_to_huge(activation):
    """Expert e has one gate and one up as biases, and only token e visits it."""
    sizes = np.array([1e-9, 1e-4, 0.1, 0.7, 1, 2, 4, 9, 20, 100, 1e6], np.float32)
    gate, up = (grid.ravel() for grid in np.meshgrid(np.r_[sizes, -sizes], [1e-6, -3, 20, -500]))
    matrix = unscaled(np.tile(np.eye(64), (len(gate), 1, 1)))
    biases = (np.repeat(bias[:, None], 64, 1).astype(np.float32) for bias in (gate, up))
    ids = np.arange(len(gate), dtype=np.int32)[:, None]
    x, weights = np.zeros((len(gate), 64), np.float32), np.ones(ids.shape, np.float32)
    case = Case(x, ids, weights, mm.Experts(matrix, matrix, matrix, *biases), None, activation)
    expected = oracle.activate(activation, gate.astype(float), up)
    # The oracle's sigmoid is only absolutely precise: a difference of two numbers near 1/2.
    slack = 2e-16 * np.abs(gate * (up + getattr(activation, "up_offset", 0)))
    assert np.all(np.abs(case.run("cpu")[:, 0] - expected) <= 2**-8 * np.abs(expected) + slack)
