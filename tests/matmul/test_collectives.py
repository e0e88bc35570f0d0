"""The ops over several ranks, with and without a workspace, against float64."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import number_formats as nf
from support.implementations import ALL, make_mesh
from support.matmul_cases import BF16, F16, F32, FORMATS, Case, formats_on
from support.tolerance import assert_same_bits

import jax_megamoe as mm

every_implementation = pytest.mark.parametrize("implementation", ALL)
both_paths = pytest.mark.parametrize("fused", [False, True], ids=["xla", "workspace"])
both_ops = pytest.mark.parametrize("scatter_axis", [None, 0], ids=["all_reduce", "reduce_scatter"])


@both_paths
@pytest.mark.parametrize(("form", "implementation"), formats_on(ALL))
def test_every_format(form, fused, implementation):
    # Ranks, layouts and ops take turns, so that each format meets two of each.
    turn = list(FORMATS).index(form) + fused
    ranks, scatter_axis = (2, 4, 8, 1)[turn // 2 % 4], (None, 0)[turn % 2]
    case = Case.random(
        form, 24, 128, 48, transpose_w=turn % 3 == 0, ranks=ranks, terms="bias residual"
    )
    got = case.reduce(implementation, fused, scatter_axis, out_dtype=F32)
    case.assert_matches(got, implementation)


@every_implementation
@both_paths
@pytest.mark.parametrize(
    ("wire_dtype", "out_dtype", "scatter_axis"), [(None, None, 0), (F16, F32, None), (F32, F16, 0)]
)
def test_partial_results_travel_in_the_wire_dtype(
    wire_dtype, out_dtype, scatter_axis, fused, implementation
):
    case = Case.random("bf16", 8, 32, 32, ranks=4)
    got = case.reduce(
        implementation, fused, scatter_axis, wire_dtype=wire_dtype, out_dtype=out_dtype
    )
    assert got.dtype == (out_dtype or BF16)
    case.assert_matches(got, implementation, wire_dtype or BF16)
    assert_same_bits(np.asarray(got).astype(wire_dtype or BF16).astype(got.dtype), got)


@every_implementation
@both_paths
@pytest.mark.parametrize(
    ("form", "scatter_axis"), [("e4m3 per token", 0), ("int8", 1), ("e5m2 x e4m3", -2)]
)
def test_three_axes_and_per_token_scales_scatter(form, scatter_axis, fused, implementation):
    case = Case.random(form, (4, 36), 128, 32, transpose_w=True, ranks=4, terms="residual")
    got = case.reduce(implementation, fused, scatter_axis, out_dtype=F32)
    case.assert_matches(got, implementation)


@every_implementation
def test_columns_scatter_too(implementation):
    case = Case.random("bf16", 3, 32, 32, ranks=2, terms="residual")
    case.assert_matches(case.reduce(implementation, False, 1, out_dtype=F32), implementation)


@every_implementation
@both_paths
@both_ops
@pytest.mark.parametrize("check_vma", [True, False])
def test_bias_and_residual_count_once(check_vma, scatter_axis, fused, implementation):
    zeros, ones = np.zeros((2, 32), BF16), np.ones((32, 16), BF16)
    case = Case(zeros, ones, ranks=2, bias=ones[0], residual=2 * ones[:2])
    got = case.reduce(implementation, fused, scatter_axis, check_vma=check_vma)
    np.testing.assert_array_equal(nf.value(got), 3)


@every_implementation
@both_paths
@both_ops
@pytest.mark.parametrize(("m", "k", "n"), [(0, 16, 16), (2, 0, 16), (2, 16, 0)])
def test_empty_axes(m, k, n, scatter_axis, fused, implementation):
    case = Case.random("bf16", m, k, n, ranks=2, terms="bias residual")
    got = case.reduce(implementation, fused, scatter_axis, out_dtype=F32)
    case.assert_matches(got, implementation)


@every_implementation
@both_paths
def test_each_rank_has_its_own_scales_and_residual(fused, implementation):
    case = Case.random("bf16", 4, 48, 16, ranks=2)
    shards = [np.split(case.x, 2, 1), np.split(case.w * np.repeat([1, 1e3], 48)[:, None], 2)]
    workspace = case.workspace(implementation) if fused else None
    residuals = np.arange(2 * 4 * 16, dtype=F32).reshape(8, 16)

    def body(x, w, residual):
        x, w = (mm.quantize(a, np.int8, (None, None)) for a in (x, w))
        options = {"out_dtype": F32, "workspace": workspace, "implementation": implementation}
        return mm.matmul_all_reduce(x, w, "tp", residual=residual, **options), x, w

    call = jax.shard_map(body, mesh=case.mesh(implementation), in_specs=P("tp"), out_specs=P("tp"))
    got, x, w = jax.jit(call)(*map(np.concatenate, shards), residuals)
    total = sum(
        float(x.scale[r, 0] * w.scale[r, 0])
        * (nf.elements(x.qvalue)[4 * r :][:4] @ nf.elements(w.qvalue)[48 * r :][:48])
        for r in range(2)
    )
    np.testing.assert_allclose(got, np.tile(total, (2, 1)) + residuals, rtol=1e-5)


@every_implementation
@both_paths
@pytest.mark.parametrize("axis_name", ["a", ("b", "a")])
def test_meshes_of_several_explicit_axes(axis_name, fused, implementation):
    mesh = make_mesh(implementation, (2, 2, 2), ("a", "data", "b"))
    case = Case.random("bf16", (2, 8), 16, 16, ranks=4 if len(axis_name) == 2 else 2)
    capacity = {"max_rows": 8, "columns": 16}
    workspace = mm.PeerWorkspace.for_matmul(mesh, axis_name, **capacity) if fused else None
    options = {"out_dtype": F32, "workspace": workspace, "implementation": implementation}

    @jax.jit
    @jax.shard_map(mesh=mesh, out_specs=(P("data"), P("data", axis_name)))
    def both(x, w):
        whole = mm.matmul_all_reduce(x, w, axis_name, **options)
        return whole, mm.matmul_reduce_scatter(x, w, axis_name, scatter_axis=1, **options)

    x = jax.device_put(case.x, NamedSharding(mesh, P("data", None, axis_name)))
    for got in both(x, jax.device_put(case.w, NamedSharding(mesh, P(axis_name)))):
        case.assert_matches(got, implementation)


@every_implementation
@pytest.mark.parametrize(
    ("form", "gather_axis"),
    [
        ("bf16", 0),
        ("e4m3 in blocks", 1),
        ((FORMATS["e5m2 per tensor"][0], BF16), 1),
        ("mxfp4", 0),
        ("int8", 2),
    ],
)
def test_all_gather_matmul(form, gather_axis, implementation):
    case = Case.random(form, (4, 6), 128, 256, ranks=2, terms="bias")
    x_specs = mm.partition_specs(case.x, P(*[None] * gather_axis, "tp"))
    options = {"gather_axis": gather_axis, "out_dtype": F32, "implementation": implementation}
    call = jax.shard_map(
        lambda x, w, bias: mm.all_gather_matmul(x, w, "tp", bias=bias, **options),
        mesh=case.mesh(implementation),
        in_specs=(x_specs, mm.partition_specs(case.w, P(None, "tp")), P("tp")),
        out_specs=P(None, None, "tp"),
    )
    case.assert_matches(jax.jit(call)(case.x, case.w, case.bias), implementation)


@pytest.mark.parametrize("block", [(None, None), (4, 16)])
def test_gathered_rows_keep_the_scales_of_their_rank(block):
    x = np.random.default_rng(0).standard_normal((12, 32)) * np.repeat([1, 1e3], 6)[:, None]
    quantize = functools.partial(mm.quantize, qtype=nf.E4M3, block=block)
    identity = np.eye(32, dtype=F32)
    call = jax.shard_map(
        lambda x: mm.all_gather_matmul(quantize(x), identity, "tp", out_dtype=F32),
        mesh=Case(None, None, ranks=2).mesh("reference"),
        in_specs=P("tp"),
        out_specs=P("tp"),
    )
    expected = np.concatenate([nf.value(quantize(half)) for half in np.split(x, 2)])
    np.testing.assert_allclose(jax.jit(call)(x), np.tile(expected, (2, 1)), rtol=1e-6)
