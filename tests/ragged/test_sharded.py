"""mm.ragged_dot on arrays that are sharded over Auto and Explicit axes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P, lax
from jax.experimental import serialize_executable
from jax.sharding import AxisType
from support.dense import assert_matches
from support.hlo import Program
from support.implementations import make_mesh

import jax_megamoe as mm
from jax_megamoe import serving
from jax_megamoe.runtime import choice

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(0)
LHS = RNG.standard_normal((24, 128), np.float32)
RHS = RNG.standard_normal((12, 128, 48), np.float32) / 8
# Groups cross from one device's rows to the next, one device's groups are empty, and rows are left.
SIZES = np.array([5, 0, 2, 0, 0, 0, 9, -3, 1, 1, 0, 3], np.int32)
GROUPS = np.repeat(np.arange(12), SIZES.clip(0))


def plain(lhs, rhs, sizes=None):
    rows = jnp.einsum("mk,mkn->mn", lhs[: len(GROUPS)], rhs[GROUPS])
    return jnp.pad(rows, ((0, len(lhs) - len(GROUPS)), (0, 0)))


def with_gradients(op, argnums=(0, 1)):
    def loss(*operands):
        y = op(*operands)
        return jnp.sin(y).sum(), y

    return jax.grad(loss, argnums, has_aux=True)


@functools.cache
def expected():
    return jax.jit(with_gradients(plain))(LHS, RHS)


def mesh_of(*kinds, shape=(2, 4)):
    devices = make_mesh("cpu", shape, ("a", "b"), AxisType.Auto).devices
    return jax.sharding.Mesh(devices, ("a", "b"), axis_types=kinds or (AxisType.Auto,) * 2)


def placed(mesh, *pairs):
    def place(tree, spec):
        specs = mm.partition_specs(tree, spec)
        return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))

    return [place(*pair) for pair in pairs]


def gathered_shapes(compiled):
    steps = Program(compiled).steps
    gathers = [step.instruction for step in steps if step.instruction.opcode == "all-gather"]
    return [result.shape for gather in gathers for result in gather.results]


def assert_no_weights_are_gathered(compiled):
    assert all(len(shape) < 3 for shape in gathered_shapes(compiled))


@pytest.mark.parametrize(
    ("rows", "weights", "shape", "implementation"),
    [
        (P(), P(("b", "a")), (3, 2), None),
        (P(None, "a"), P("b", "a"), (2, 4), "xla"),
        (P(None, "a"), P(None, "a", "b"), (2, 3), None),
        (P(("a", "b")), P(), (2, 4), None),
        (P("a"), P("b"), (2, 4), "reference"),
        (P("b", "a"), P(None, "a"), (2, 4), None),
    ],
    ids=str,
)
def test_nothing_is_gathered(rows, weights, shape, implementation):
    operands = placed(mesh_of(shape=shape), (LHS, rows), (RHS, weights), (SIZES, P()))
    step = with_gradients(functools.partial(mm.ragged_dot, implementation=implementation))
    like_the_operands = (operands[0].sharding, operands[1].sharding), None
    compiled = jax.jit(step, out_shardings=like_the_operands).lower(*operands).compile()
    assert_matches(compiled(*operands), expected(), 1e-5)
    assert not gathered_shapes(compiled)


@pytest.mark.parametrize("weights", [P("b"), P(None, "b"), P(None, None, "b")], ids=str)
def test_few_rows_move_to_weights_that_share_their_axis(weights):
    operands = placed(mesh_of(), (LHS, P(("a", "b"))), (RHS, weights), (SIZES, P("a")))
    shardings = (operands[0].sharding, operands[1].sharding), operands[0].sharding
    step = jax.jit(with_gradients(mm.ragged_dot), out_shardings=shardings)
    compiled = step.lower(*operands).compile()
    assert_matches(compiled(*operands), expected(), 1e-5)
    assert_no_weights_are_gathered(compiled)


def test_small_weights_move_to_rows_that_share_their_axis():
    lhs, rhs = np.tile(LHS, (8, 1)), RHS[:1, :, :8]
    operands = placed(mesh_of(), (lhs, P("b")), (rhs, P(None, "b")), (np.int32([192]), P()))
    compiled = jax.jit(mm.ragged_dot).lower(*operands).compile()
    assert_matches(compiled(*operands), lhs @ rhs[0], 1e-5)
    assert gathered_shapes(compiled) == [rhs.shape]


@pytest.mark.parametrize(
    ("qtype", "block", "weights"),
    [
        (jnp.int4, (1, 32), P("a", None, "b")),
        (jnp.int8, (1, None), P(None, "a", "b")),
        (jnp.float8_e4m3fn, (24, 64), P("b", "a")),
    ],
    ids=str,
)
def test_quantised_weights_stay_where_they_are(qtype, block, weights):
    rhs = mm.quantize(RHS.mT, qtype, block)
    operands = placed(mesh_of(), (LHS, P()), (rhs, weights), (SIZES, P()))
    step = with_gradients(functools.partial(mm.ragged_dot, transpose_rhs=True), 0)
    step = jax.jit(step)
    wanted = jax.jit(with_gradients(plain, 0))(LHS, mm.dequantize(rhs).mT)
    assert_matches(step(*operands), wanted, 1e-5)
    assert_no_weights_are_gathered(step.lower(*operands).compile())


@pytest.mark.parametrize("implementation", ["cpu", "reference"])
def test_a_block_of_scales_is_never_cut(implementation):
    lhs = mm.quantize(np.tile(LHS, 2), jnp.float8_e4m3fn, (1, 128))
    rhs = mm.quantize(np.tile(RHS.mT, 2), jnp.float8_e4m3fn, (128, 128))
    op = functools.partial(mm.ragged_dot, preferred_element_type=jnp.float32, transpose_rhs=True)
    codes, scales = placed(mesh_of(), (rhs.qvalue, P(None, "a", "b")), (rhs.scale, P()))
    y = op(lhs, mm.QArray(codes, scales, block=rhs.block), SIZES, implementation=implementation)
    assert_matches(y, plain(mm.dequantize(lhs), mm.dequantize(rhs).mT), 1e-5)


def test_partial_sums_are_not_rounded():
    # In bfloat16 the first device's sum would lose its 1, and the others cancel the rest.
    lhs, rhs = np.zeros((8, 32), jnp.bfloat16), np.ones((1, 32, 8), jnp.bfloat16)
    lhs[:, [0, 1, 31]] = 1024, 1, -1024
    y = mm.ragged_dot(*placed(mesh_of(), (lhs, P()), (rhs, P(None, "b"))), np.int32([8]))
    np.testing.assert_array_equal(y, np.ones((8, 8), jnp.bfloat16), strict=True)


def test_a_named_kernel_gets_whole_matrices_if_it_refuses_their_parts():
    lhs, rhs = LHS.astype(jnp.bfloat16), RHS.astype(jnp.bfloat16)
    operands = placed(mesh_of(), (lhs, P()), (rhs, P("a", None, "b")), (SIZES, P()))
    y = mm.ragged_dot(*operands, preferred_element_type=jnp.float32, implementation="interpret")
    assert_matches(y, plain(np.float32(lhs), np.float32(rhs)), 1e-5)


def test_a_nan_stays_in_its_group():
    lhs, rhs = LHS.copy(), RHS.copy()
    lhs[len(GROUPS) :] = rhs[1] = rhs[7] = np.nan
    operands = placed(mesh_of(), (lhs, P("a")), (rhs, P("b")), (SIZES, P()))
    assert_matches(jax.jit(with_gradients(mm.ragged_dot))(*operands), expected(), 1e-5)


def test_a_scan_over_layers_with_vmap_inside():
    def step(op):
        def layer(x, rhs):
            return x + jax.vmap(lambda rows: op(rows, rhs, SIZES))(x).mean(-1, keepdims=True), None

        return jax.jit(with_gradients(lambda x, stack: lax.scan(layer, x, stack)[0]))

    x, stack = np.stack([LHS, LHS[::-1]]), np.stack([RHS, RHS[::-1]]) / 4
    operands = placed(mesh_of(), (x, P(None, "a")), (stack, P(None, None, "b")))
    compiled = step(mm.ragged_dot).lower(*operands).compile()
    assert_matches(compiled(*operands), step(plain)(x, stack), 1e-5)
    assert (12, 128, 48) not in gathered_shapes(compiled)


def test_inside_a_shard_map_over_only_some_axes():
    mesh, specs = mesh_of(), (P(), P(None, None, "a"), P())
    op = jax.shard_map(
        mm.ragged_dot, mesh=mesh, in_specs=specs, out_specs=P(None, "a"), axis_names={"a"}
    )
    operands = placed(mesh, (LHS, P()), (RHS, P("b", None, "a")), (SIZES, P()))
    assert_matches(jax.jit(with_gradients(op))(*operands), expected(), 1e-5)


@pytest.mark.parametrize("other", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_explicit_axes(other):
    mesh = mesh_of(AxisType.Explicit, other)
    op = functools.partial(mm.ragged_dot, out_sharding=P("a"))
    with jax.default_device(None), jax.set_mesh(mesh):
        operands = placed(mesh, (LHS, P("a")), (RHS, P(None, None, "b")), (SIZES, P()))
        compiled = jax.jit(with_gradients(op)).lower(*operands).compile()
        (dlhs, drhs), y = compiled(*operands)
        assert jax.typeof(op(*operands)).sharding.spec == P("a", None)
        with pytest.raises(ValueError, match="pass out_sharding"):
            mm.ragged_dot(*operands)
    assert_matches(((dlhs, drhs), y), expected(), 1e-5)
    assert list(map(jax.typeof, (dlhs, drhs))) == list(map(jax.typeof, operands[:2]))
    assert_no_weights_are_gathered(compiled)


@pytest.mark.parametrize(
    ("weights", "result"), [(P(reduced={"a"}), P()), (P(None, "a"), P(unreduced={"a"}))], ids=str
)
def test_unfinished_sums_are_refused(weights, result):
    with jax.default_device(None), jax.set_mesh(mesh_of(AxisType.Explicit, AxisType.Explicit)):
        rhs = jax.device_put(RHS, weights)
        with pytest.raises(NotImplementedError, match="no array may be reduced or unreduced"):
            mm.ragged_dot(LHS, rhs, SIZES, out_sharding=result)


def test_out_sharding_may_bring_its_own_mesh():
    mesh = mesh_of(AxisType.Explicit, AxisType.Explicit)
    wanted = NamedSharding(mesh, P("b", "a"))
    sizes = np.where(SIZES < 0, 1 - 2**32, SIZES.astype(np.int64))  # Its low half is 1.
    y = mm.ragged_dot(*placed(mesh, (LHS, P()), (RHS, P("b"))), sizes, out_sharding=wanted)
    assert y.sharding == wanted
    assert_matches(y, expected()[1], 1e-5)


def test_shardings_that_only_jit_is_told():
    shardings = [NamedSharding(mesh_of(), spec) for spec in (P(), P("b"), P())]
    compiled = jax.jit(mm.ragged_dot, in_shardings=shardings).lower(LHS, RHS, SIZES).compile()
    assert_matches(compiled(LHS, RHS, SIZES), expected()[1], 1e-5)
    assert not gathered_shapes(compiled)


def test_a_program_can_be_saved():
    operands = placed(mesh_of(), (LHS, P()), (RHS, P("b")), (SIZES, P()))
    op = jax.jit(mm.ragged_dot)
    saved = serialize_executable.serialize(op.lower(*operands).compile())
    loaded = serialize_executable.deserialize_and_load(*saved, backend="cpu")
    assert_matches(loaded(*operands), expected()[1], 1e-5)
    exported = jax.export.export(op, disabled_checks=serving.disabled_checks())(*operands)
    assert_matches(exported.call(*operands), expected()[1], 1e-5)


def test_the_cache_can_tell_programs_apart_without_their_callbacks():
    def text(**options):
        operands = placed(mesh_of(), (LHS, P()), (RHS, P("b")), (SIZES, P()))
        lowered = jax.jit(lambda *a: mm.ragged_dot(*a, **options)).lower(*operands)
        return re.sub(r'backend_config = "\d+"', "", lowered.as_text())

    assert text() == text() != text(implementation="reference")


def test_a_cache_that_would_miss_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "_warned_of", set())
    operands = placed(mesh_of(), (LHS, P()), (RHS, P("b")), (SIZES, P()))
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    try:
        with pytest.warns(UserWarning, match="jax_remove_custom_partitioning_ptr_from_cache_key"):
            jax.jit(lambda *a: mm.ragged_dot(*a)).lower(*operands)
    finally:
        jax.config.update("jax_compilation_cache_dir", before)


def test_temporaries_are_below_those_of_lax():
    def temporary_bytes(op, weights):
        shapes = ((64, 256), P()), ((16, 256, 256), weights)
        operands = [
            jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh_of(), spec))
            for shape, spec in shapes
        ]
        compiled = jax.jit(op).lower(*operands, np.ones(16, np.int32)).compile()
        return Program(compiled).temporary_bytes

    for weights in P(("a", "b")), P(None, "a", "b"):
        assert temporary_bytes(mm.ragged_dot, weights) < temporary_bytes(lax.ragged_dot, weights)
