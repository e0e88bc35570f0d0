"""The small calls that planted faults are tried on. Each raises unless it comes out right."""

from functools import partial

import jax
import numpy as np
from jax import P, lax
from jax.sharding import AxisType, Mesh
from support import matmul_cases
from support.moe_formats import BF16, FORMS
from support.sharded_moe import sharded_layer

import jax_megamoe as mm
from jax_megamoe.ragged.operands import Activated, Gathered, Operands, Provider
from jax_megamoe.ragged.primitive import dot_through_activation
from jax_megamoe.runtime import interpreter
from jax_megamoe.runtime.tuning import Tuning, tuned


def on_each_schedule(call, check, num_sms=2):
    """Four seeds cover how late asynchronous work lands, and reuse a workspace."""
    for seed in range(4):
        with interpreter.schedule(seed, num_sms):
            check(jax.block_until_ready(call()))


def mesh_of(ranks, axis_name):
    return Mesh(np.array(jax.devices()[:ranks]), (axis_name,), (AxisType.Auto,))


def moe_workspace(mesh, **options):
    return mm.PeerWorkspace.for_moe(mesh, "ep", max_tokens=16, hidden=1024, top_k=2, **options)


def matmul_workspace(mesh, **options):
    return mm.PeerWorkspace.for_matmul(mesh, "tp", max_rows=4, columns=16, **options)


def moe(variant, form, *sizes, routing="auto"):
    case = FORMS[form].case(*sizes)
    with tuned(variant=variant, routing=routing):
        options = {"compute_dtype": case.compute_dtype, "implementation": "interpret"}
        layer = jax.jit(partial(mm.mega_moe, **options))
        check = partial(case.check, implementation="interpret")
        on_each_schedule(lambda: layer(*case.args), check)


def moe_with_adapters(variant, form, *sizes):
    case = FORMS[form].case(*sizes).with_lora(gate=8, up=16, down=8)
    with tuned(variant=variant):
        layer = jax.jit(partial(mm.mega_moe, implementation="interpret"))
        check = partial(case.check, implementation="interpret")
        on_each_schedule(lambda: layer(*case.args, lora=case.lora), check)


def moe_with_peers(form, *sizes, **changes):
    case, mesh = FORMS[form].case(*sizes).but(**changes), mesh_of(2, "ep")
    with moe_workspace(mesh) as workspace:
        layer = sharded_layer(mesh, workspace=workspace, implementation="interpret")
        check = partial(case.check, implementation="interpret")
        on_each_schedule(lambda: layer(*case.args, None), check)


def moe_round_its_pool():
    """Each slot goes to another expert of the first rank: eight tiles, in a pool of five."""
    with tuned(variant="narrow", band=1, window=1):
        moe_with_peers("bf16", 4, 64, 64, 16, ids=np.arange(8, dtype=np.int32).reshape(4, 2))


def matmul(variant, form, *sizes):
    case = matmul_cases.Case.random(form, *sizes, transpose_w=True)
    with tuned(variant=variant):
        product = jax.jit(partial(mm.matmul, transpose_w=True, implementation="interpret"))
        check = partial(case.assert_matches, implementation="interpret")
        on_each_schedule(lambda: product(case.x, case.w), check)


def matmul_with_peers(ranks, rows, n, scatter_axis=None):
    case = matmul_cases.Case.random("bf16", rows, 16, n, ranks=ranks)
    with case.workspace("interpret") as workspace, tuned(variant="small"):
        options = {"workspace": workspace, "wire_dtype": np.float32}
        product = jax.jit(case.sharded("interpret", scatter_axis, **options))
        check = partial(case.assert_matches, implementation="interpret", wire_dtype=np.float32)
        on_each_schedule(lambda: product(*case.operands), check)


def small_integers(*shape):
    """Their products sum exactly."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def ragged_dot(variant, sizes, k, n, *, quantized=False):
    lhs, rhs = small_integers(sum(sizes), k), small_integers(len(sizes), n, k)
    groups = np.split(lhs, np.cumsum(sizes)[:-1])
    expected = np.concatenate([rows @ matrix.T for rows, matrix in zip(groups, rhs, strict=True)])
    weights = rhs.astype(BF16)
    if quantized:
        weights = mm.QArray(rhs.astype(np.int8), np.ones((len(sizes), n, 1), "f"), block=(1, None))
    with tuned(variant=variant):
        options = {"preferred_element_type": np.float32, "implementation": "interpret"}
        product = jax.jit(partial(mm.ragged_dot, transpose_rhs=True, **options))
        check = partial(np.testing.assert_array_equal, desired=expected)
        on_each_schedule(lambda: product(lhs.astype(BF16), weights, np.int32(sizes)), check)


def ragged_weight_gradient(variant, sizes, k, n):
    lhs, dy = small_integers(sum(sizes), k), small_integers(sum(sizes), n)
    groups = np.split(np.arange(len(lhs)), np.cumsum(sizes)[:-1])
    expected = np.stack([lhs[rows].T @ dy[rows] for rows in groups]).astype(BF16)

    def loss(rhs):
        y = mm.ragged_dot(lhs.astype(BF16), rhs, np.int32(sizes), implementation="interpret")
        return (y * dy).sum()

    with tuned(variant=variant):
        gradient = jax.jit(jax.grad(loss))
        check = partial(np.testing.assert_array_equal, desired=expected)
        on_each_schedule(lambda: gradient(np.zeros_like(expected)), check)


def ragged_through_activation(variant, sizes, k, n):
    """Of gathered rows. ReLU2's slope at 1 is 2."""
    tokens, rhs = small_integers(9, k), small_integers(len(sizes), k, n)
    indices, groups = np.arange(sum(sizes), dtype=np.int32) % 9, np.arange(len(sizes)).repeat(sizes)
    expected = (2 * (tokens @ rhs)[groups, indices]).astype(BF16)
    up, weights = np.ones_like(expected), np.ones(len(indices), np.float32)
    activated = Activated((up,), weights, mm.ReLU2(), np.dtype(BF16), False)
    lhs = Gathered(tokens.astype(BF16), indices)
    operands = Operands(lhs, rhs.astype(BF16), np.int32(sizes), activated=activated)
    provider = Provider("ragged_dot", "interpret", Tuning(variant=variant))
    run = jax.jit(lambda operands: dot_through_activation(operands, False, provider).inputs[0])
    check = partial(np.testing.assert_array_equal, desired=expected)
    on_each_schedule(lambda: run(operands), check)


def moe_of(x, workspace):
    w = np.ones((1, 128, 128), np.float32)
    routing = np.zeros((len(x), 2), np.int32), np.ones((len(x), 2), np.float32)
    options = {"workspace": workspace, "implementation": "interpret"}
    return mm.mega_moe(x, *routing, mm.Experts(w, w, w).quantize(), axis_name="ep", **options)


def reduce_scatter_of(x, workspace):
    return mm.matmul_reduce_scatter(
        x[:, :16], x[:, :16].repeat(4, 0), "tp", workspace=workspace, implementation="interpret"
    )


def assert_fails(body, mesh, workspace, reason):
    """`body(x)` on each rank gives NaN on the first, and the workspace says why."""
    spec = P(*mesh.axis_names)
    call = jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    with workspace, interpreter.schedule(num_sms=2):
        y = np.asarray(jax.jit(call)(np.ones((8, 128), BF16)), np.float32)
        assert np.isnan(y[: len(y) // 2]).all()
        assert reason in str(workspace.memory.failure())


def with_a_missing_rank(op, make_workspace, axis_name):
    mesh = mesh_of(2, axis_name)
    workspace = make_workspace(mesh, timeout_s=0.01)

    def body(x):
        zeros = jax.numpy.zeros_like(jax.eval_shape(partial(op, workspace=workspace), x))
        return lax.cond(lax.axis_index(axis_name) == 0, lambda: op(x, workspace), lambda: zeros)

    assert_fails(body, mesh, workspace, "rank 1 did not arrive")


def on_another_mesh(op, make_workspace, axis_name):
    mesh = mesh_of(2, axis_name)
    workspace = make_workspace(Mesh(mesh.devices[::-1], mesh.axis_names, mesh.axis_types))
    assert_fails(partial(op, workspace=workspace), mesh, workspace, "mesh")


MOE = moe_of, moe_workspace, "ep"
MATMUL = reduce_scatter_of, matmul_workspace, "tp"

# Each block should get enough tiles, and steps, to go round its rings. The quickest come first.
CASES = {
    "matmul": partial(matmul, "small", "bf16", 72, 512, 128),
    "matmul in a cluster": partial(matmul, "large_multicast", "e4m3 in blocks", 136, 768, 128),
    "matmul that decodes": partial(matmul, "small", "int8 weights in groups of 32", 72, 512, 128),
    "ragged": partial(ragged_dot, "narrow", [130, 0, 5], 320, 72),
    "ragged gradient": partial(ragged_weight_gradient, "narrow", [330, 0, 5, 7, 9], 136, 72),
    "ragged that decodes": partial(ragged_dot, "large", [70, 0, 5], 256, 72, quantized=True),
    "ragged through an activation": partial(ragged_through_activation, "small", [9, 5], 384, 72),
    "moe": partial(moe, "small", "fp8", 32, 1024, 256, 4),
    "moe in a cluster": partial(moe, "large_multicast", "fp8", 72, 256, 256, 1),
    "moe that splits blocks": partial(moe, "narrow", "fp8", 4, 128, 256, 2),
    "moe that staggers": partial(moe, "large_staggered", "bf16", 72, 128, 256, 2),
    "moe that counts together": partial(
        moe, "small", "bf16", 48, 64, 64, 40, routing="sorted_together"
    ),
    "moe that decodes": partial(moe, "small", "int4", 8, 512, 256, 2),
    "moe that folds": partial(moe, "small", "mxfp4 by e4m3", 8, 512, 256, 2),
    "moe with adapters": partial(moe_with_adapters, "small", "int4", 12, 256, 128, 3),
    "moe with adapters that staggers": partial(
        moe_with_adapters, "large_staggered", "bf16", 12, 64, 64, 2
    ),
    "moe with peers": partial(moe_with_peers, "fp8", 32, 256, 256, 2),
    "moe round its pool": moe_round_its_pool,
    "all-reduce": partial(matmul_with_peers, 2, 72, 272),
    "one-shot all-reduce": partial(matmul_with_peers, 3, 4, 80),
    "reduce-scatter": partial(matmul_with_peers, 3, 12, 80, 0),
    "moe on another mesh": partial(on_another_mesh, *MOE),
    "moe with a missing rank": partial(with_a_missing_rank, *MOE),
    "matmul on another mesh": partial(on_another_mesh, *MATMUL),
    "matmul with a missing rank": partial(with_a_missing_rank, *MATMUL),
}
