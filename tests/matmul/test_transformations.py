"""Gradients, `vmap`, `scan` and `remat`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import number_formats as nf
from support.implementations import ALL
from support.matmul_cases import BF16, F16, F32, Case, random_matrix
from support.tolerance import assert_tokens_close

import jax_megamoe as mm

every_implementation = pytest.mark.parametrize("implementation", ALL)
both_paths = pytest.mark.parametrize("fused", [False, True], ids=["xla", "workspace"])
both_ops = pytest.mark.parametrize("scatter_axis", [None, 1], ids=["all_reduce", "reduce_scatter"])
# Relative L2 errors of a row: a few roundings to the gradient's dtype.
TOLERANCE = {np.dtype(F32): (1e-5, 1e-5), np.dtype(F16): (1e-3, 2e-3), np.dtype(BF16): (5e-3, 1e-2)}


def cotangent(case, scale=1.0):
    n = case.w.shape[0 if case.transpose_w else 1]
    return scale * random_matrix(np.random.default_rng(1), (*case.x.shape[:-1], n), BF16).astype(
        F32
    )


def exact_gradients(case, dy):
    x, w, dy = nf.value(case.x), nf.value(case.w), nf.value(dy)
    rows, dy_rows = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
    dw = dy_rows.T @ rows if case.transpose_w else rows.T @ dy_rows
    return dy @ (w if case.transpose_w else w.T), dw, dy_rows.sum(0), dy


def assert_gradients(function, case, argnums, dy=None):
    dy = cotangent(case) if dy is None else dy
    loss = jax.grad(lambda *operands: (function(*operands).astype(F32) * dy).sum(), argnums)
    exact = exact_gradients(case, dy)
    for argnum, got in zip(argnums, jax.jit(loss)(*case.operands), strict=True):
        assert got.dtype == case.operands[argnum].dtype
        assert_tokens_close(got, exact[argnum], TOLERANCE[got.dtype])


@every_implementation
@pytest.mark.parametrize(
    ("form", "argnums"),
    [("bf16", (0, 1, 2)), ("fp16", (1,)), ("int4 weights in groups of 64", (0,)), ("int8", (2,))],
)
def test_gradients_of_the_product(form, argnums, implementation):
    case = Case.random(form, (2, 5), 128, 32, transpose_w=form == "fp16", terms="bias")
    options = {"transpose_w": case.transpose_w, "implementation": implementation}
    assert_gradients(lambda x, w, bias, _: mm.matmul(x, w, bias=bias, **options), case, argnums)


@every_implementation
@both_paths
@both_ops
@pytest.mark.parametrize("check_vma", [True, False])
def test_gradients_over_ranks(check_vma, scatter_axis, fused, implementation):
    case = Case.random("bf16", (2, 4), 16, 32, ranks=4, terms="bias residual")
    workspace = case.workspace(implementation) if fused else None
    call = case.sharded(implementation, scatter_axis, check_vma, workspace=workspace, out_dtype=F32)
    assert_gradients(jax.checkpoint(call), case, (0, 1, 2, 3))


@both_paths
@both_ops
@pytest.mark.parametrize("argnums", [(0, 1), (2,), (3,)])
def test_float32_gradients_are_not_rounded_to_the_wire(argnums, scatter_axis, fused):
    case = Case.random((F32, F32), (2, 4), 5, 7, ranks=2, terms="bias residual")
    workspace = case.workspace("reference") if fused else None
    call = case.sharded("reference", scatter_axis, workspace=workspace, wire_dtype=F16)
    assert_gradients(call, case, argnums, cotangent(case, 2.0**-40))


@every_implementation
def test_gradients_of_all_gather_matmul(implementation):
    case = Case.random("bf16", 8, 16, 32, ranks=2, terms="bias")
    options = {"out_dtype": F32, "implementation": implementation}
    call = jax.shard_map(
        lambda x, w, bias, _: mm.all_gather_matmul(x, w, "tp", bias=bias, **options),
        mesh=case.mesh(implementation),
        in_specs=(P("tp"), P(None, "tp"), P("tp"), P()),
        out_specs=P(None, "tp"),
    )
    assert_gradients(call, case, (0, 1, 2))


@both_paths
def test_a_replicated_input_gets_the_gradient_of_every_rank(fused):
    case = Case.random((F32, F32), 3, 4, 5, ranks=2)
    workspace = case.workspace("reference") if fused else None
    call = jax.shard_map(
        lambda x, w: mm.matmul_all_reduce(x, w, "tp", workspace=workspace),
        mesh=case.mesh("reference"),
        in_specs=(P(), P("tp")),
        out_specs=P(),
    )
    dx = jax.jit(jax.grad(lambda x: call(x, case.w).sum()))(case.x[:, :4])
    np.testing.assert_allclose(dx, np.tile(case.w.reshape(2, 4, 5).sum((0, 2)), (3, 1)), rtol=1e-5)


def test_forward_mode_and_second_derivatives():
    case = Case.random((F32, F32), (), 4, 3)
    hessian = jax.jit(jax.hessian(lambda x: (mm.matmul(x, case.w) ** 2).sum() / 2))(case.x)
    np.testing.assert_allclose(hessian, case.w @ case.w.T, rtol=1e-5, atol=1e-6)


@every_implementation
@both_paths
def test_gradient_through_a_scan_of_frozen_fp8_layers(fused, implementation):
    layers = [Case.random("e4m3 weights in blocks", 4, 128, 256, ranks=2, seed=s) for s in (0, 1)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *(layer.w for layer in layers))
    case = layers[0]
    workspace = case.workspace(implementation) if fused else None
    layer = case.sharded(implementation, workspace=workspace)

    def loss(x, weights):
        step = jax.checkpoint(lambda x, w: (layer(x, w, None, None) / 16, None))
        return jax.lax.scan(step, x, weights)[0].astype(F32).sum()

    dx = jax.jit(jax.grad(loss))(case.x, stacked)
    exact = np.ones((4, 256)) @ (nf.value(layers[0].w) @ nf.value(layers[1].w)).T / 256
    assert_tokens_close(dx, exact, TOLERANCE[dx.dtype])


@every_implementation
@pytest.mark.parametrize("in_axes", [(0, None, None), (None, None, 0), (None, 0, None), (0, 0, 0)])
def test_vmap_of_the_product(in_axes, implementation):
    cases = [Case.random("e5m2 x e4m3", 3, 32, 16, terms="bias", seed=seed) for seed in range(2)]
    operands = [
        each[0] if axis is None else jax.tree.map(lambda *leaves: np.stack(leaves), *each)
        for axis, *each in zip(in_axes, *(case.operands for case in cases), strict=False)
    ]
    call = jax.vmap(lambda x, w, b: mm.matmul(x, w, bias=b, implementation=implementation), in_axes)
    for i, got in enumerate(np.asarray(jax.jit(call)(*operands))):
        x, w, bias = (cases[0 if a is None else i].operands[j] for j, a in enumerate(in_axes))
        Case(x, w, bias=bias).assert_matches(got, implementation)


@every_implementation
@both_paths
@pytest.mark.parametrize(
    ("scatter_axis", "in_axes"),
    [(0, (1, None, None, None)), (None, (None, None, None, 0)), (0, (None, 0, 0, None))],
)
def test_vmap_over_ranks(scatter_axis, in_axes, fused, implementation):
    cases = [Case.random("bf16", 4, 16, 16, ranks=2, terms="bias residual", seed=s) for s in (0, 1)]
    operands = [
        each[0] if axis is None else np.stack(each, axis)
        for axis, *each in zip(in_axes, *(case.operands for case in cases), strict=True)
    ]
    workspace = cases[0].workspace(implementation, max_rows=8) if fused else None
    call = cases[0].sharded(implementation, scatter_axis, workspace=workspace, out_dtype=F32)
    for i, got in enumerate(np.asarray(jax.jit(jax.vmap(call, in_axes))(*operands))):
        x, w, *terms = (cases[0 if a is None else i].operands[j] for j, a in enumerate(in_axes))
        Case(x, w, False, 2, *terms).assert_matches(got, implementation)


@every_implementation
def test_the_ranks_may_be_a_vmap_axis(implementation):
    case = Case.random("bf16", 4, 16, 16, ranks=2, terms="bias")
    options = {"bias": case.bias, "out_dtype": F32, "implementation": implementation}

    def rank(x, w):
        whole = mm.matmul_all_reduce(x, w, "tp", **options)
        return whole, mm.matmul_reduce_scatter(x, w, "tp", **options)

    shards = jnp.stack(np.split(case.x, 2, 1)), jnp.stack(np.split(case.w, 2))
    whole, runs = jax.jit(jax.vmap(rank, axis_name="tp"))(*shards)
    for got in (*whole, runs.reshape(4, 16)):
        case.assert_matches(got, implementation)


@every_implementation
@both_paths
def test_a_donated_residual_becomes_the_result(fused, implementation):
    case = Case.random("bf16", 4, 16, 16, ranks=2, terms="residual")
    workspace = case.workspace(implementation) if fused else None
    call = case.sharded(implementation, 0, workspace=workspace, wire_dtype=F32)
    sharding = NamedSharding(case.mesh(implementation), P("tp"))
    residual = jnp.copy(jax.device_put(case.residual, sharding))
    got = jax.jit(call, donate_argnums=3)(case.x, case.w, None, residual)
    assert residual.is_deleted()
    case.assert_matches(got, implementation)


@both_paths
def test_shard_map_without_jit(fused):
    case = Case.random("bf16", 2, 16, 16, ranks=2)
    workspace = case.workspace("reference") if fused else None
    call = case.sharded(None, workspace=workspace, out_dtype=F32)
    case.assert_matches(call(*case.operands), "reference")
