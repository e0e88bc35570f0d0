"""Every op under pairs of transformations, beside the same layer in plain jnp.

`make test-thorough` draws a few pairs for each op, and `make test-long` runs them all.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st
from jax import P, lax
from jax.sharding import AxisType
from support.dense import assert_matches, dense_moe
from support.implementations import make_mesh
from support.properties import drawing
from support.transformations import (
    ON_ONE_DEVICE,
    OVER_RANKS,
    grad,
    jvp,
    on_ranks,
    vmap_of_both,
    vmap_over_ranks,
)

import jax_megamoe as mm

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((16, 64), np.float32)
W = RNG.standard_normal((3, 4, 64, 64), np.float32) / 8
EXPERTS, LINEAR = mm.Experts(*W), (W[0, 0], W[1, 0, 0])
ADAPTERS = mm.LoRA(up=(W[0, :, :8], W[1, ..., :8]), down=(W[1, :, :8], W[2, ..., :8]))


@dataclasses.dataclass
class Op:
    ours: Callable
    plain: Callable
    weights: Any
    has_ranks: bool = False
    is_first_order: bool = False


def route(x):
    logits, ids = lax.top_k(x[:, :4], 2)
    return ids, jax.nn.softmax(logits)


def moe(x, experts, **options):
    return mm.mega_moe(x, *route(x), experts, **options)


def plain_moe(x, experts, **options):
    return dense_moe(x, *route(x), experts, **options)


def with_adapters(layer):
    return lambda x, lora: layer(x, EXPERTS.quantize("int8"), lora=lora)


def plain_parallel_moe(x, experts):
    whole = jax.tree.map(lambda leaf: lax.all_gather(leaf, "r", tiled=True), experts)
    return plain_moe(x, whole)


def expert_parallel(layer, whole_mesh=False):
    return on_ranks(layer, "r", (P("r"), P("r")), P("r"), whole_mesh)


def over_a_vmap_axis(layer):
    def call(*arguments):
        halves = jax.tree.map(lambda a: a.reshape(2, -1, *a.shape[1:]), arguments)
        return jax.vmap(layer, axis_name="r")(*halves).reshape(arguments[0].shape)

    return call


def tensor_parallel(layer):
    split = mm.Experts(P(None, "r"), P(None, "r"), P(None, None, "r"))
    return on_ranks(layer, "r", (P(), split), P())


def group_sizes(x):
    return (x[:, :4] > 0).sum(0) // 4 + jnp.array([0, 1, 0, 0])


def plain_ragged_dot(x, w):
    group = (jnp.arange(len(x))[:, None] >= group_sizes(x).cumsum()).sum(1)
    return jnp.einsum("mg,mk,gkn->mn", jax.nn.one_hot(group, len(w)), x, w)


def row_parallel(layer, *out_spec, whole_mesh=False):
    specs = P(None, "r"), (P("r"), P())
    return on_ranks(
        lambda x, w: layer(x, w[0], "r", bias=w[1]), "r", specs, P(*out_spec), whole_mesh
    )


def plain_all_reduce(x, w, axis, bias):
    return lax.psum(x @ w, axis) + bias


def plain_reduce_scatter(x, w, axis, bias):
    return lax.psum_scatter(x @ w, axis, tiled=True) + bias


def column_parallel(layer):
    specs = P("r"), (P(None, "r"), P("r"))
    return on_ranks(lambda x, w: layer(x, w[0], "r", bias=w[1]), "r", specs, P(None, "r"))


def plain_all_gather(x, w, axis, bias):
    return lax.all_gather(x, axis, tiled=True) @ w + bias


def with_workspace(op, make, **sizes):
    def call(*arguments, **options):
        return op(*arguments, workspace=workspace(jax.sharding.get_abstract_mesh()), **options)

    workspace = functools.cache(lambda mesh: make(mesh, "r", **sizes))
    return call


def for_peers(wrap):
    return functools.partial(wrap, whole_mesh=True)


def on_both(wrap, ours, plain, weights, **facts):
    return Op(wrap(ours), wrap(plain), weights, **facts)


parallel_moe = functools.partial(moe, axis_name="r")
peer_moe = with_workspace(parallel_moe, mm.PeerWorkspace.for_moe, max_tokens=64, hidden=64, top_k=2)
peer_all_reduce = with_workspace(
    mm.matmul_all_reduce, mm.PeerWorkspace.for_matmul, max_rows=64, columns=64
)
moe_op = functools.partial(on_both, weights=EXPERTS, is_first_order=True)
linear_op = functools.partial(on_both, weights=LINEAR, has_ranks=True)

OPS = {
    "moe": Op(moe, plain_moe, EXPERTS, is_first_order=True),
    "moe with adapters": moe_op(with_adapters, moe, plain_moe, weights=ADAPTERS),
    "moe over ranks": moe_op(expert_parallel, parallel_moe, plain_parallel_moe, has_ranks=True),
    "moe over peers": moe_op(
        for_peers(expert_parallel), peer_moe, plain_parallel_moe, has_ranks=True
    ),
    "moe over vmap": moe_op(over_a_vmap_axis, parallel_moe, plain_parallel_moe),
    "moe in tensor parallel": moe_op(
        tensor_parallel,
        functools.partial(moe, tensor_axis="r"),
        lambda x, w: lax.psum(plain_moe(x, w), "r"),
        has_ranks=True,
    ),
    "ragged_dot": Op(lambda x, w: mm.ragged_dot(x, w, group_sizes(x)), plain_ragged_dot, W[0]),
    "matmul": Op(lambda x, w: mm.matmul(x, w[0], bias=w[1]), lambda x, w: x @ w[0] + w[1], LINEAR),
    "all-reduce": linear_op(row_parallel, mm.matmul_all_reduce, plain_all_reduce),
    "all-reduce over peers": linear_op(for_peers(row_parallel), peer_all_reduce, plain_all_reduce),
    "reduce-scatter": linear_op(
        lambda layer: row_parallel(layer, "r"), mm.matmul_reduce_scatter, plain_reduce_scatter
    ),
    "all-gather": linear_op(column_parallel, mm.all_gather_matmul, plain_all_gather),
}


def crossings(op):
    """(outer, inner, type of the mesh's axes). Without ranks there is no mesh."""
    for pair in itertools.product(ON_ONE_DEVICE + OVER_RANKS, repeat=2):
        has_mesh = op.has_ranks or set(pair) & set(OVER_RANKS)
        for axis_type in (AxisType.Auto, AxisType.Explicit) if has_mesh else (None,):
            yield *pair, axis_type


def is_refused(op, outer, inner):
    return op.is_first_order and (jvp in (outer, inner) or outer is inner is grad)


def check(op, outer, inner, axis_type, give_up):
    def run(layer):
        return jax.jit(outer(inner(layer, "inner"), "outer"))(X, op.weights)

    mesh = axis_type and make_mesh("cpu", (2, 2, 2), ("outer", "inner", "r"), axis_type)
    with jax.default_device(None if mesh else jax.devices("cpu")[0]), jax.set_mesh(mesh):
        try:
            expected = run(op.plain)
        except Exception as error:
            give_up(f"plain JAX cannot do this: {str(error).splitlines()[0]}")
        if is_refused(op, outer, inner):
            with pytest.raises((TypeError, NotImplementedError), match="write the layer over"):
                run(op.ours)
        else:
            assert_matches(run(op.ours), expected, 2e-5)


@pytest.mark.parametrize("name", OPS)
@drawing(3)
@given(data=st.data())
def test_some_pairs(name, data):
    crossing = data.draw(st.sampled_from(list(crossings(OPS[name]))))
    check(OPS[name], *crossing, give_up=lambda reason: reject())


def test_a_bias_under_two_vmaps_of_which_one_names_a_mesh_axis():
    check(OPS["all-reduce"], vmap_over_ranks, vmap_of_both, AxisType.Auto, give_up=pytest.skip)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "outer", "inner", "axis_type"),
    [(name, *crossing) for name, op in OPS.items() for crossing in crossings(op)],
)
def test_every_pair(name, outer, inner, axis_type):
    check(OPS[name], outer, inner, axis_type, give_up=pytest.skip)
