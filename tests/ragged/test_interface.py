"""mm.ragged_dot in place of lax.ragged_dot: under JAX's transformations, and on bad input."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from support.dense import assert_matches
from support.implementations import make_mesh

import jax_megamoe as mm

RNG = np.random.default_rng(0)
LHS, RHS = (
    RNG.standard_normal((2, 12, 8), np.float32),
    RNG.standard_normal((2, 3, 8, 16), np.float32),
)
SIZES = np.array([[3, 0, 7], [1, 9, 2]], np.int32)


def loss_of(op):
    return lambda lhs, rhs, sizes: jnp.sin(op(lhs, rhs, sizes)).sum()


def looped(op, in_axes):
    def pick(args, i):
        return [a if axis is None else a[i] for a, axis in zip(args, in_axes, strict=True)]

    return lambda *args: jax.tree.map(
        lambda *ys: jnp.stack(ys), *(op(*pick(args, i)) for i in (0, 1))
    )


TRANSFORMATIONS = {
    "jvp": lambda op: lambda a, b, s: jax.jvp(lambda a, b: op(a, b, s), (a, b), (a**2, b + 1)),
    "remat": lambda op: jax.grad(jax.checkpoint(loss_of(op)), (0, 1)),
    "second order": lambda op: jax.grad(
        lambda *args: sum((g**2).sum() for g in jax.grad(loss_of(op), (0, 1))(*args)), (0, 1)
    ),
    "scan": lambda op: jax.grad(
        lambda a, b, s: lax.scan(
            lambda a, _: (jnp.tanh(op(a, b, s)[:, :8] / 4), None), a, length=2
        )[0].sum(),
        (0, 1),
    ),
}


def plain(lhs, rhs, sizes):
    groups = (jnp.arange(len(lhs))[:, None] >= sizes.cumsum()).sum(1)
    return jnp.einsum("mk,gkn,mg->mn", lhs, rhs, jax.nn.one_hot(groups, len(rhs)))


def test_it_is_lax_ragged_dot():
    args = LHS[0], RHS[0], SIZES[0]
    assert_matches(mm.ragged_dot(*args), lax.ragged_dot(*args), 1e-6)
    assert str(jax.make_jaxpr(mm.ragged_dot)(*args)).count("= megamoe_ragged_dot[") == 1


def test_it_takes_the_arguments_of_lax_in_their_order():
    ours, theirs = (inspect.signature(op).parameters for op in (mm.ragged_dot, lax.ragged_dot))
    for a, b in zip(list(ours.values())[: len(theirs)], theirs.values(), strict=True):
        assert (a.name, a.kind, a.default) == (b.name, b.kind, b.default)


@pytest.mark.parametrize(
    "precision",
    ["highest", lax.Precision.DEFAULT, ["high", "default"], "TF32_TF32_F32", "F32_F32_F32"],
    ids=str,
)
def test_a_precision_that_exact_products_meet_changes_nothing(precision):
    y = mm.ragged_dot(LHS[0], RHS[0], SIZES[0], precision, reduction_order="unordered")
    np.testing.assert_array_equal(y, mm.ragged_dot(LHS[0], RHS[0], SIZES[0]), strict=True)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("BF16_BF16_F32", jnp.bfloat16), (lax.DotAlgorithmPreset.F16_F16_F32, jnp.float16)],
)
def test_an_algorithm_rounds_the_operands(precision, dtype):
    y = mm.ragged_dot(LHS[0], RHS[0], SIZES[0], precision, implementation="cpu")
    lhs, rhs = (np.float32(side[0].astype(dtype)) for side in (LHS, RHS))
    assert y.dtype == jnp.float32
    assert_matches(y, plain(lhs, rhs, SIZES[0]), 1e-6)


@pytest.mark.parametrize(
    ("dtype", "precision", "preferred"),
    [
        ("float64", None, None),
        ("float32", None, "float64"),
        ("int8", None, "int32"),
        ("complex64", None, None),
        ("float8_e4m3fn", None, "float32"),
        ("float32", "F16_F16_F16", None),
    ],
)
def test_what_no_kernel_has_is_left_to_lax(dtype, precision, preferred):
    lhs, rhs = ((9 * side[0]).astype(dtype) for side in (LHS, RHS))
    with jax.enable_x64():
        y = mm.ragged_dot(lhs, rhs.mT, SIZES[0], precision, preferred, transpose_rhs=True)
        wanted = lax.ragged_dot(lhs, rhs, SIZES[0], precision, preferred and np.dtype(preferred))
    assert y.dtype == wanted.dtype
    np.testing.assert_allclose(y, wanted, rtol=1e-6)


def test_64_bits_are_32_unless_they_are_enabled():
    y = mm.ragged_dot(np.float64(LHS[0]), RHS[0], SIZES[0], None, float, implementation="cpu")
    np.testing.assert_array_equal(y, mm.ragged_dot(LHS[0], RHS[0], SIZES[0]), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_group_offset_places_the_matrices_among_the_groups(dtype):
    lhs, rhs, sizes = LHS[0].astype(dtype), RHS[0].astype(dtype), np.array([2, 1, 0, 4, 3])

    def among_zeros(lhs, rhs, offset):
        matrices = lax.dynamic_update_slice_in_dim(
            jnp.zeros((13, 8, 16), dtype), rhs, offset + 4, 0
        )
        return plain(lhs, matrices[4:9], sizes)

    def step(op):
        loss = lambda *args: jnp.sin(op(*args).real).sum()  # noqa: E731
        return jax.jit(lambda *args: (op(*args), jax.grad(loss, (0, 1))(*args)))

    ours = step(lambda a, b, offset: mm.ragged_dot(a, b, sizes, group_offset=offset[None]))
    theirs = step(among_zeros)
    for offset in np.int32([-4, -1, 0, 1, 2, 4, 6]):
        pairs = map(jax.tree.leaves, (ours(lhs, rhs, offset), theirs(lhs, rhs, offset)))
        for actual, wanted in zip(*pairs, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-4)


def test_group_offset_with_quantised_operands():
    lhs = mm.quantize(np.tile(LHS[0], 16), jnp.float8_e4m3fn, (1, 128))
    rhs = mm.quantize(np.tile(RHS[0].mT, 16), jnp.float8_e4m3fn, (128, 128))
    op = functools.partial(mm.ragged_dot, preferred_element_type="float32", transpose_rhs=True)
    y = op(lhs, jax.tree.map(lambda leaf: leaf[1:], rhs), SIZES[1], group_offset=1)
    np.testing.assert_array_equal(y, op(lhs, rhs, SIZES[1]).at[:1].set(0))


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name):
    ours, theirs = (jax.jit(TRANSFORMATIONS[name](op)) for op in (mm.ragged_dot, plain))
    assert_matches(ours(LHS[0], RHS[0], SIZES[0]), theirs(LHS[0], RHS[0], SIZES[0]), 1e-5)


@pytest.mark.parametrize(
    "in_axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)], ids=str
)
def test_vmap_inside_and_outside_grad(in_axes):
    args = [a if axis == 0 else a[0] for a, axis in zip((LHS, RHS, SIZES), in_axes, strict=True)]

    def both(op, mapped):
        inside = jax.grad(loss_of(mapped(op, in_axes)), (0, 1))
        return jax.jit(lambda *a: (inside(*a), mapped(jax.grad(loss_of(op), (0, 1)), in_axes)(*a)))

    assert_matches(both(mm.ragged_dot, jax.vmap)(*args), both(plain, looped)(*args), 1e-5)


@pytest.mark.parametrize("implementation", ["cpu", "reference", "xla"])
def test_replicated_weights_get_every_ranks_gradient(implementation):
    def gradient(op):
        mesh = make_mesh("cpu", (2,), ("dp",), AxisType.Auto)
        mapped = jax.shard_map(op, mesh=mesh, in_specs=(P("dp"), P(), P("dp")), out_specs=P("dp"))
        return jax.jit(jax.grad(loss_of(mapped), (0, 1)))(LHS.reshape(24, 8), RHS[0], SIZES.ravel())

    ours = functools.partial(mm.ragged_dot, implementation=implementation)
    assert_matches(gradient(ours), gradient(plain), 1e-5)


@pytest.mark.parametrize(
    ("m", "g", "k", "n"), [(0, 2, 8, 8), (4, 0, 8, 8), (4, 2, 0, 8), (4, 2, 8, 0)]
)
def test_empty_operands(m, g, k, n):
    y = mm.ragged_dot(jnp.ones((m, k)), jnp.ones((g, k, n)), jnp.ones(g, int))
    np.testing.assert_array_equal(y, np.zeros((m, n), np.float32), strict=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"lhs": LHS}, ValueError, r"lhs must be \[M, k\]"),
        ({"lhs": LHS[0].astype(np.int8)}, TypeError, "lhs must be bfloat16.*or a QArray"),
        ({"rhs": RHS[0].mT}, ValueError, "with lhs's k = 8.*pass transpose_rhs=True"),
        ({"group_sizes": SIZES[0, :2]}, ValueError, r"group_sizes must be \(3,\)"),
        ({"group_sizes": SIZES[0] * 1.0}, TypeError, "group_sizes must be integers"),
        ({"preferred_element_type": jnp.int32}, TypeError, "preferred_element_type must be"),
        ({"precision": "fastest!"}, ValueError, "Precision argument must be one of"),
        ({"group_offset": np.zeros(2, int)}, ValueError, "group_offset must be a scalar"),
        ({"group_offset": 1.0}, TypeError, "group_offset must be integers"),
        ({"group_sizes": SIZES.ravel()}, ValueError, "or longer with a group_offset"),
        ({"reduction_order": "linear"}, NotImplementedError, "reduction_order must be None or"),
        ({"out_sharding": "x"}, TypeError, "out_sharding must be a PartitionSpec"),
        ({"out_sharding": P("x")}, ValueError, "mesh"),
        (
            {"precision": "F16_F16_F16", "implementation": "cpu"},
            NotImplementedError,
            'only "xla" takes precision=F16_F16_F16',
        ),
        (
            {
                "precision": "F16_F16_F16",
                "rhs": mm.QArray(np.int8(RHS[0]), np.ones((3, 1, 1), "f")),
            },
            TypeError,
            "dequantize it first",
        ),
        ({"implementation": "interpret"}, NotImplementedError, "no kernel for float32 weights"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        mm.ragged_dot(**{"lhs": LHS[0], "rhs": RHS[0], "group_sizes": SIZES[0]} | changes)


@pytest.mark.parametrize("implementation", ["cpu", "reference", "xla"])
@pytest.mark.parametrize(
    ("dtype", "dy"), [("float16", 1e-8), ("float16", 1e5), ("bfloat16", 1 + 2**-10)]
)
def test_a_float32_cotangent_is_not_narrowed(implementation, dtype, dy):
    # In bfloat16 the two halves of dy would cancel, and in float16 they would vanish or overflow.
    lhs, rhs = np.full((4096, 8), 2**-14 if dy > 2 else 1, dtype), np.full((1, 8, 8), 1e-3, dtype)
    signs = np.indices((4096, 8)).sum(0) % 2 if dtype == "bfloat16" else 0
    dy = np.broadcast_to(np.where(signs, -1, dy), lhs.shape).astype(np.float32)
    options = {"preferred_element_type": jnp.float32, "implementation": implementation}
    op = functools.partial(mm.ragged_dot, group_sizes=np.array([4096]), **options)
    dlhs, drhs = jax.jit(lambda *operands: jax.vjp(op, *operands)[1](dy))(lhs, rhs)
    assert_matches(drhs[0], lhs.T.astype(float) @ dy, 2**-8)
    wanted = (dy @ rhs[0].T.astype(float)).astype(dtype)
    np.testing.assert_allclose(np.float32(dlhs), np.float32(wanted), rtol=2**-7)


@pytest.mark.parametrize("implementation", ["cpu", "reference", "xla"])
@pytest.mark.parametrize("size", [1e-9, 1e6])
def test_a_quantised_operand_is_not_narrowed_to_the_other_ones_dtype(implementation, size):
    options = {"preferred_element_type": jnp.float32, "implementation": implementation}
    op = functools.partial(mm.ragged_dot, group_sizes=SIZES[0], transpose_rhs=True, **options)
    lhs, rhs = np.tile(LHS[0], 4), np.tile(RHS[0].mT, 4)
    for side in (0, 1):
        operands = [lhs.astype(np.float16), rhs.astype(np.float16)]
        operands[side] = mm.quantize(size * (lhs, rhs)[side], jnp.int8, (1, None))
        a, b = (mm.dequantize(m) if i == side else np.float32(m) for i, m in enumerate(operands))
        assert_matches(op(*operands), plain(a, b.mT, SIZES[0]), 1e-5)
