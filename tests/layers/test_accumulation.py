"""Parameters that are marked `reduced` over the data axis are summed over it once, at the end."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from jax import P, lax
from support.blocks import SIZES, assert_trees_close, make, tokens
from support.hlo import Program
from support.implementations import make_mesh

from jax_megamoe import linen
from jax_megamoe.nnx import RowParallelLinear

MICROBATCHES = tokens(3, 4)
long = pytest.mark.long


def with_marks(tree, **marks):
    def mark(array):
        spec = jax.typeof(array).sharding.spec
        return jax.reshard(array, P(*spec.partitions, **marks))

    return jax.tree.map(mark, tree)


def accumulated(apply, params, batches, over):
    """The gradient, summed over the microbatches."""
    marked = with_marks(params, reduced=frozenset(over))
    gradient = jax.grad(lambda params, x: jnp.sin(apply(params, x)).sum())

    def step(total, x):
        return jax.tree.map(jnp.add, total, gradient(marked, x)), None

    zeros = with_marks(jax.tree.map(jnp.zeros_like, params), unreduced=frozenset(over))
    return with_marks(lax.scan(step, zeros, batches)[0])


def sums_over_data(program):
    """How many times each all-reduce runs, but for those that are along "model" alone."""
    along_model = (
        "replica_groups={{0,1},{2,3}}",
        "replica_groups=mesh['data'=2,'model'=2] {'model'}",
    )
    steps = [step for step in program.steps if step.instruction.opcode.startswith("all-reduce")]
    return [s.times for s in steps if not any(way in s.instruction.rest for way in along_model)]


def of_nnx(layer):
    graph, params, rest = nnx.split(layer, nnx.Param, ...)
    return (lambda params, x: nnx.merge(graph, params, rest)(x)), params


def moe(mesh):
    axes = {"mesh": mesh, "axis_name": "model"} if mesh else {}
    return of_nnx(make(shared_intermediate=64, use_router_bias=True, norms=("output",), **axes))


def adapters(mesh):
    axes = {"mesh": mesh, "tensor_axis": "model"} if mesh else {}
    return of_nnx(make(quantize="int8", lora_rank=2, lora_matrices=("up",), **axes))


def linear(mesh):
    axes = {"mesh": mesh, "axis_name": "model"} if mesh else {}
    return of_nnx(RowParallelLinear(128, 16, **axes, rngs=nnx.Rngs(0)))


def in_linen(mesh):
    module = linen.MoE(*SIZES, **({"mesh": mesh, "axis_name": "model"} if mesh else {}))
    return module.apply, nn.unbox(module.init(jax.random.key(0), MICROBATCHES[0]))


def in_the_callers_shard_map(mesh):
    apply, params = moe(mesh)

    def mapped(params, x):
        in_specs = jax.tree.map(lambda array: jax.typeof(array).sharding.spec, (params, x))
        return jax.shard_map(apply, in_specs=in_specs, out_specs=in_specs[1])(params, x)

    return mapped if mesh else apply, params


def on_one_device(layer):
    apply, params = layer(None)
    return jax.jit(jax.grad(lambda params: jnp.sin(apply(params, MICROBATCHES)).sum()))(params)


@pytest.mark.parametrize(
    ("layer", "spec"),
    [
        (moe, P(None, ("data", "model"))),
        (linear, P(None, "data")),
        pytest.param(adapters, P(None, "data"), marks=long),
        pytest.param(in_the_callers_shard_map, P(None, ("data", "model")), marks=long),
        pytest.param(in_linen, P(None, "data"), marks=long),
    ],
)
def test_no_microbatch_sums_over_the_data_axis(layer, spec):
    wanted, mesh = on_one_device(layer), make_mesh("cpu", (2, 2), ("data", "model"))
    with jax.set_mesh(mesh):
        (apply, params), batches = layer(mesh), jax.device_put(MICROBATCHES, spec)
        step = jax.jit(lambda *operands: accumulated(apply, *operands, {"data"}))
        compiled = step.lower(params, batches).compile()
        assert_trees_close(compiled(params, batches), wanted)
    assert set(sums_over_data(Program(compiled))) == {1}


@long
def test_a_mark_on_an_axis_that_splits_no_tokens_gives_the_same_gradient():
    wanted, mesh = on_one_device(linear), make_mesh("cpu", (2, 2), ("data", "model"))
    with jax.set_mesh(mesh):
        apply, params = linear(mesh)
        step = jax.jit(lambda *operands: accumulated(apply, *operands, {"data"}))
        assert_trees_close(step(params, jax.device_put(MICROBATCHES, P())), wanted)
