"""What XLA makes of `ragged_dot` on eight H100s, over an Auto axis."""

import jax
import jax.numpy as jnp
import pytest
from jax import NamedSharding, P, ShapeDtypeStruct, lax
from support import h100
from support.hlo import Program

import jax_megamoe as mm

LHS = ShapeDtypeStruct((4096, 2048), jnp.bfloat16)
RHS = ShapeDtypeStruct((64, 2048, 1024), jnp.bfloat16)
SIZES = ShapeDtypeStruct((64,), jnp.int32)
MIB = 1 << 20


def step_of(op, rows, weights):
    def step(lhs, rhs, sizes):
        return jax.grad(lambda *a: jnp.square(op(*a, sizes)).sum(), (0, 1))(lhs, rhs)

    mesh = h100.mesh(8)
    shardings = NamedSharding(mesh, rows), NamedSharding(mesh, weights)
    shapes = h100.placed((LHS, RHS, SIZES), (rows, weights, P()), mesh)
    return Program(jax.jit(step, out_shardings=shardings).lower(*shapes).compile())


@pytest.mark.parametrize("weights", [P("ranks"), P(None, "ranks"), P(None, None, "ranks")], ids=str)
def test_sharded_weights_stay_where_they_are(weights):
    program = step_of(mm.ragged_dot, P(), weights)
    assert program.kernel_calls == 3 and not program.xlas_products and not program.host_waits
    assert program.temporary_bytes < 64 * MIB  # The weights are 256 MiB.


def test_sharded_rows_stay_where_they_are():
    ours, theirs = (step_of(op, P("ranks"), P()) for op in (mm.ragged_dot, lax.ragged_dot))
    assert ours.kernel_calls == 3 and ours.collectives == ["all-reduce"]
    assert ours.temporary_bytes < theirs.temporary_bytes / 4


def test_quantised_weights_stay_where_they_are():
    rhs = jax.eval_shape(lambda rhs: mm.quantize(rhs.mT, jnp.int4, (1, 32)), RHS)
    shapes = h100.placed((LHS, rhs, SIZES), (P(), P("ranks"), P()), h100.mesh(8))
    op = jax.jit(lambda *operands: mm.ragged_dot(*operands, transpose_rhs=True))
    program = Program(op.lower(*shapes).compile())
    assert program.kernel_calls == 1 and program.collectives == ["all-reduce"]
