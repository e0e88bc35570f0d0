"""mm.ragged_dot in place of lax.ragged_dot: under JAX's transformations, and on bad input."""

import functools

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
