"""What the layer's backward pass asks of a grouped product besides its two operands."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from support import oracle, tolerance
from support.bounded import Bounded, apply, product
from support.implementations import ALL, NATIVE, SM90, devices_for, make_mesh
from support.moe_cases import to_numpy
from support.ragged_cases import BF16, E4M3, F16, F32, draw, quantised

import jax_megamoe as mm
from jax_megamoe.ragged import primitive
from jax_megamoe.ragged.activation import through_activation
from jax_megamoe.ragged.operands import Activated, Gathered, Operands, Provider, Update
from jax_megamoe.runtime import interpreter
from jax_megamoe.runtime.tuning import Tuning

SIZES = np.int32([0, 1, 70, 0, 131, 7])
ROWS, USED, TOKENS = 220, 209, 50
GROUP_OF_ROW = np.repeat(np.arange(len(SIZES)), SIZES)
INDICES = np.random.default_rng(0).integers(0, TOKENS, ROWS, np.int32)
GPT_OSS = mm.SwiGLU(1.5, 1.702, 1)

everywhere = pytest.mark.parametrize("implementation", ALL)


def provider(implementation, variant="auto"):
    return Provider("mega_moe", implementation, Tuning(variant=variant)).for_gradients()


def dot(implementation, operands, transpose, dtype=F32):
    run = jax.jit(primitive.dot, static_argnums=(1, 2, 3))
    return run(operands, transpose, dtype, provider(implementation))


def through(implementation, operands, transpose, variant="auto"):
    run = jax.jit(primitive.dot_through_activation, static_argnums=(1, 2))
    return to_numpy(run(operands, transpose, provider(implementation, variant)))


def rows(width, dtype=BF16, seed=0):
    """With NaN past the last group."""
    values = draw(seed + 1, ROWS, width, dtype=dtype)[seed]
    values[USED:] = np.nan
    return values


def weights(name, k, n, transpose, dtype=BF16, seed=0):
    """Another `seed` has the same matrices in another order."""
    shape = (len(SIZES), n, k) if transpose else (len(SIZES), k, n)
    stack = draw(*shape, dtype=dtype) if name == "float" else quantised(name, *shape)
    return jax.tree.map(lambda leaf: np.roll(leaf, seed, axis=0), stack)


def arithmetic_of(implementation, dtype):
    return tolerance.of(implementation, np.dtype(dtype).name).arithmetic


def exact_dot(implementation, lhs, rhs, transpose):
    """Of the rows in use."""
    arithmetic = arithmetic_of(implementation, lhs.dtype)
    matrices = Bounded.exactly(oracle.values(rhs))
    if isinstance(rhs, mm.QArray):
        matrices = oracle.decoded(rhs, lhs.dtype.name, arithmetic)
        matrices = matrices.widened(2**-8 * (implementation == "cpu" and not transpose))
    result = Bounded.zeros((USED, rhs.shape[1 if transpose else 2]))
    for group in range(len(SIZES)):
        own, matrix = np.flatnonzero(group == GROUP_OF_ROW), matrices[group]
        term = product(Bounded.exactly(lhs[own]), matrix.T if transpose else matrix, arithmetic)
        result.add_at(own, term)
    return result


def assert_rows_within(actual, expected):
    tolerance.assert_elements_within(actual[:USED], expected)
    assert not np.asarray(actual)[USED:].any()


@everywhere
@pytest.mark.parametrize(
    ("name", "transpose", "dtype"),
    [("float", False, BF16), ("float", True, F16), ("int4", False, BF16)],
)
def test_gathered_rows_give_the_bits_of_a_copy(implementation, name, transpose, dtype):
    tokens, rhs = draw(TOKENS, 136, dtype=dtype), weights(name, 136, 320, transpose, dtype)
    gathered, copied = (
        dot(implementation, Operands(lhs, rhs, SIZES), transpose)
        for lhs in (Gathered(tokens, INDICES), tokens[INDICES])
    )
    tolerance.assert_same_bits(gathered, copied)


@everywhere
def test_gathered_rows_with_scales(implementation):
    tokens = to_numpy(mm.quantize(draw(TOKENS, 160) * np.exp2(draw(TOKENS, 1)), E4M3, (1, 128)))
    copy, rhs = jax.tree.map(lambda leaf: leaf[INDICES], tokens), weights("fp8", 160, 200, True)
    gathered, copied = (
        dot(implementation, Operands(lhs, rhs, SIZES), True)
        for lhs in (Gathered(tokens, INDICES), copy)
    )
    tolerance.assert_same_bits(gathered, copied)


@everywhere
@pytest.mark.parametrize("sides", [[1], [0, 1], [0]], ids=["rhs", "both", "lhs"])
def test_either_side_of_an_outer_product_is_gathered(implementation, sides):
    tokens = [draw(TOKENS + 1, width) for width in (136, 264)]
    indices = np.where(np.arange(ROWS) < USED, INDICES, TOKENS).astype(np.int32)
    tokens[0][TOKENS] = tokens[1][TOKENS] = np.nan
    copies = [each[indices] for each in tokens]
    mixed = [Gathered(tokens[i], indices) if i in sides else copies[i] for i in range(2)]
    run = jax.jit(primitive.outer, static_argnums=(1, 2))
    gathered, copied = (
        run(Operands(*pair, SIZES), F32, provider(implementation)) for pair in (mixed, copies)
    )
    assert np.isfinite(copied).all()
    tolerance.assert_same_bits(gathered, copied)


@everywhere
@pytest.mark.parametrize(
    ("name", "transpose"),
    [("float", False), ("float", True), ("fp8", True), ("int4 zp 32", False), ("nvfp4", False)],
)
def test_two_products_are_one_sum(implementation, name, transpose):
    pairs = [(rows(160, seed=i), weights(name, 160, 288, transpose, seed=i)) for i in range(2)]
    first, second = (exact_dot(implementation, *pair, transpose) for pair in pairs)
    actual = dot(implementation, Operands(*pairs[0], SIZES, second=pairs[1]), transpose, BF16)
    assert_rows_within(actual, (first + second).widened(2**-22))


def update_of(width, rank, dtype=BF16):
    return Update(rows(rank, dtype), draw(len(SIZES), width, rank, dtype=dtype), 1, np.dtype(F32))


def exact_update(implementation, update):
    """Apart from the main product, it is rounded."""
    low_rank = exact_dot(implementation, update.low, update.factors, True)
    return low_rank.widened(tolerance.unit_roundoff(update.low.dtype))


@everywhere
@pytest.mark.parametrize(("name", "rank"), [("float", 16), ("int4", 72)])
def test_two_products_and_an_update(implementation, name, rank):
    pairs = [(rows(72, seed=i), weights(name, 72, 320, False, seed=i)) for i in range(2)]
    update = update_of(320, rank)
    first, second = (exact_dot(implementation, *pair, False) for pair in pairs)
    actual = dot(implementation, Operands(*pairs[0], SIZES, None, update, pairs[1]), False)
    expected = first + second + exact_update(implementation, update)
    assert_rows_within(actual, expected.widened(2**-22))


def formula(activation):
    if isinstance(activation, mm.ReLU2):
        return lambda up: np.maximum(up, 0) ** 2
    return functools.partial(oracle.activate, activation)


def slope(function, along):
    """By central differences. At a clamp that is half the slope, as JAX has it."""

    def moved(inputs, step):
        return function(*(each + step * (i == along) for i, each in enumerate(inputs)))

    return lambda *inputs: (moved(inputs, 1e-8) - moved(inputs, -1e-8)) / 2e-8


def activated_of(activation, width, dtype=BF16, rounding=None, wants_intermediate=True):
    count = 1 if isinstance(activation, mm.ReLU2) else 2
    inputs = tuple(2 * rows(width, dtype, seed=i) for i in range(count))
    for i, each in enumerate(inputs):
        each[:USED, 3 * i : 3 * i + 3] = 1.5, -1.5, 0
    routing = rows(1, F32)[:, 0]
    return Activated(inputs, routing, activation, np.dtype(rounding or dtype), wants_intermediate)


def check_gradients(implementation, actual, unweighted, activated):
    dtype = activated.inputs[0].dtype
    arithmetic, function = arithmetic_of(implementation, dtype), formula(activated.activation)
    inputs = [Bounded.exactly(each[:USED]) for each in activated.inputs]
    routing = Bounded.exactly(activated.weights[:USED, None]).widened(arithmetic.elementwise)
    size = np.prod([1 + abs(each.value) for each in inputs], axis=0)

    def of_inputs(function, size):
        result = apply(function, *inputs)
        result.slack += arithmetic.elementwise * (abs(result.value) + size)
        return result

    assert [each.dtype for each in actual.inputs] == [dtype] * len(inputs)
    for i, gradient in enumerate(actual.inputs):
        assert_rows_within(gradient, routing * unweighted * of_inputs(slope(function, i), 4 * size))

    exact = of_inputs(function, abs(np.prod([each.value for each in inputs], axis=0)))
    intermediate = oracle.ROUNDINGS[activated.rows.name].rows(exact, arithmetic)
    if activated.rows != dtype and dtype == BF16:
        intermediate = intermediate.widened(2**-22).rounded(oracle.round_to_bf16)
    ones = Bounded.exactly(np.ones(size.shape[1]))
    assert_rows_within(actual.weights, product(unweighted * intermediate, ones, arithmetic))
    if activated.wants_intermediate:
        assert_rows_within(actual.intermediate, routing * intermediate)
    else:
        assert actual.intermediate is None


@everywhere
@pytest.mark.parametrize(
    ("activation", "name", "transpose", "dtype", "rounding"),
    [
        (GPT_OSS, "float", False, BF16, None),
        (mm.GeGLU(), "float", True, F16, None),
        (mm.SiTU(), "nvfp4", False, BF16, None),
        (mm.ReLU2(), "int4", False, BF16, np.int8),
        (mm.SwiGLU(), "fp8", False, F16, E4M3),
        (GPT_OSS, "fp8", False, BF16, E4M3),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_the_activations_gradient(implementation, activation, name, transpose, dtype, rounding):
    tokens, rhs = draw(TOKENS, 72, dtype=dtype) / 8, weights(name, 72, 448, transpose, dtype)
    activated = activated_of(activation, 448, dtype, rounding, wants_intermediate=name != "nvfp4")
    operands = Operands(Gathered(tokens, INDICES), rhs, SIZES, activated=activated)
    unweighted = exact_dot(implementation, tokens[INDICES], rhs, transpose)
    actual = through(implementation, operands, transpose)
    check_gradients(implementation, actual, unweighted, activated)


@everywhere
def test_an_update_goes_through_the_activation_too(implementation):
    lhs, rhs, update = rows(72), weights("int4", 72, 192, False), update_of(192, 8)
    activated = activated_of(mm.SwiGLU(), 192)
    unweighted = exact_dot(implementation, lhs, rhs, False) + exact_update(implementation, update)
    actual = through(
        implementation, Operands(lhs, rhs, SIZES, None, update, None, activated), False
    )
    check_gradients(implementation, actual, unweighted.widened(2**-22), activated)


@pytest.mark.parametrize("implementation", SM90)
def test_every_variant_and_schedule_gives_the_same_bits(implementation):
    lhs, rhs = Gathered(draw(TOKENS, 72), INDICES), weights("float", 72, 264, False)
    operands = Operands(lhs, rhs, SIZES, None, update_of(264, 8), None, activated_of(GPT_OSS, 264))
    found = []
    for seed, variant in enumerate(["small", "large"], 1):
        with interpreter.schedule(seed, num_sms=seed):
            found.append(through(implementation, operands, False, variant))
    jax.tree.map(tolerance.assert_same_bits, *found)


@pytest.mark.parametrize("implementation", SM90)
@pytest.mark.parametrize("name", ["float", "nvfp4"])
def test_hopper_takes_each_step_in_one_call(implementation, name):
    lhs, rhs = Gathered(draw(TOKENS, 64), INDICES), weights(name, 64, 128, False)
    update, by = update_of(128, 8), provider(implementation)

    def steps(lhs, rows, activated):
        return (
            primitive.dot_through_activation(
                Operands(lhs, rhs, SIZES, None, update, None, activated), False, by
            ),
            primitive.dot(Operands(rows, rhs, SIZES, None, update, (rows, rhs)), False, BF16, by),
            primitive.outer(Operands(rows, lhs, SIZES), BF16, by),
        )

    text = jax.jit(steps).lower(lhs, rows(64), activated_of(GPT_OSS, 128, rounding=E4M3)).as_text()
    assert text.count("call @jax_megamoe") == 3
    assert "gather" not in text


@pytest.mark.parametrize("implementation", SM90)
@pytest.mark.parametrize("small", [0, 1e-34])
def test_a_term_whose_outer_scale_vanishes_spoils_no_other(implementation, small):
    lhs, rhs = (1e6 * rows(32, F32)).astype(BF16), weights("nvfp4", 32, 32, False)
    outer_scale = np.full_like(rhs.outer_scale, small)
    faint = mm.QArray(rhs.qvalue, rhs.block_scale, block=(1, 16), outer_scale=outer_scale)
    expected = exact_dot(implementation, lhs, rhs, False).widened(2**-22)
    for first, second in ((rhs, faint), (faint, rhs)):
        operands = Operands(lhs, first, SIZES, second=(lhs, second))
        assert_rows_within(dot(implementation, operands, False), expected)
    update = Update(lhs[:, :8], np.ones((len(SIZES), 32, 8), BF16), 1, np.dtype(F32))
    found = dot(implementation, Operands(lhs, faint, SIZES, None, update, (lhs, faint)), False)
    alone = lhs[:USED, :8].astype(float).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(found[:USED], alone.repeat(32, axis=1), rtol=2**-8)


def test_an_activations_own_arrays_get_nothing_from_the_padding():
    scaled = jax.tree_util.Partial(lambda scale, gate, up: scale * gate * up, F32(3))
    (gate, up), routing, unweighted = (
        (rows(8, seed=i) for i in range(2)),
        rows(1, F32),
        rows(8, F32),
    )
    activated = Activated((gate, up), routing[:, 0], scaled, np.dtype(BF16), False)
    _, dscaled = through_activation(unweighted, activated, np.int32(USED))
    terms = routing.astype(float) * unweighted * gate.astype(float) * up.astype(float)
    np.testing.assert_allclose(dscaled.args[0], terms[:USED].sum(), rtol=1e-5)


def all_three(implementation, dy, gate):
    activated = Activated((gate, gate), np.ones(ROWS, F32), GPT_OSS, np.dtype(BF16), True)
    down, up = weights("float", 16, 24, False), weights("float", 24, 16, False)
    gathered, by = Gathered(dy, INDICES), provider(implementation)
    found = primitive.dot_through_activation(
        Operands(gathered, down, SIZES, activated=activated), False, by
    )
    dgate, dup = found.inputs
    drows = primitive.dot(Operands(dgate, up, SIZES, second=(dup, -2 * up)), False, BF16, by)
    return found, drows, primitive.outer(Operands(gathered, found.intermediate, SIZES), F32, by)


@pytest.mark.parametrize("implementation", NATIVE)
def test_under_vmap_and_inside_shard_map(implementation):
    run, dys, gate = functools.partial(all_three, implementation), draw(2, TOKENS, 16), rows(24)
    with jax.default_device(devices_for(implementation)[0]):
        each = [to_numpy(jax.jit(run)(dy, gate)) for dy in dys]
        mapped = jax.jit(jax.vmap(run, (0, None)))(dys, gate)
    jax.tree.map(lambda a, *b: tolerance.assert_same_bits(a, np.stack(b)), mapped, *each)
    text = jax.jit(jax.vmap(lambda dy: run(dy, gate)[:2])).lower(dys).as_text()
    assert "while" not in text
    mesh = make_mesh(implementation, (2,), ("data",), jax.sharding.AxisType.Auto)
    on_ranks = jax.shard_map(run, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    sharded = jax.jit(on_ranks)(np.concatenate(dys), gate)
    jax.tree.map(lambda a, *b: tolerance.assert_same_bits(a, np.concatenate(b)), sharded, *each)
