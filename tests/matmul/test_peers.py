"""The all-reduce and reduce-scatter inside the kernel, through a PeerWorkspace."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh
from jax.sharding import PartitionSpec as P
from support.implementations import SM90
from support.matmul_cases import BF16, F16, F32, Case
from support.tolerance import assert_same_bits

import jax_megamoe as mm
from jax_megamoe.runtime import interpreter
from jax_megamoe.runtime.tuning import tuned

on_hopper = pytest.mark.parametrize("implementation", SM90)


def integers(rows, n, ranks, seed=0, terms=""):
    """A case whose partial products are exact in float32, so that only the protocol rounds."""
    case = Case.random("bf16", rows, 16, n, ranks=ranks, seed=seed, terms=terms)
    case.x, case.w = (np.round(8 * a.astype(F32)).astype(BF16) for a in (case.x, case.w))
    # The ranks' magnitudes lie far apart, so that another order of addition gives other bits.
    case.w *= np.repeat(np.exp2(-7.0 * (np.arange(ranks) % 3)), 16)[:, None].astype(BF16)
    return case


def in_rank_order(case, wire_dtype, out_dtype):
    """The result, bit for bit."""
    x, w = case.x.astype(np.float64), case.w.astype(np.float64)
    shards = zip(np.split(x, case.ranks, -1), np.split(w, case.ranks), strict=True)
    partials = [(a @ b).astype(F32).astype(wire_dtype).astype(F32) for a, b in shards]
    total = functools.reduce(np.add, partials).astype(wire_dtype).astype(F32)
    terms = [term.astype(F32) for term in (case.bias, case.residual) if term is not None]
    return functools.reduce(np.add, terms, total).astype(out_dtype)


def assert_on_every_rank(got, expected):
    for shard in got.addressable_shards:
        assert_same_bits(shard.data, expected[shard.index])


def on_each_rank(case, implementation, body):
    """`body(x, w)` of each rank's shards, stacked."""
    call = jax.shard_map(
        lambda x, w: body(x, w)[None],
        mesh=case.mesh(implementation),
        in_specs=(P(None, "tp"), P("tp")),
        out_specs=P("tp"),
        check_vma=False,
    )
    return jax.jit(call)


@on_hopper
@pytest.mark.parametrize(
    ("ranks", "rows", "n", "scatter_axis", "variant", "wire_dtype", "out_dtype"),
    [
        (1, 200, 80, None, "small", BF16, F32),
        (8, 1, 528, None, "auto", F32, F32),  # one shot
        (8, 16, 48, None, "medium", F16, BF16),
        (8, 17, 48, None, "auto", F32, F32),  # two shots, and rows that do not divide
        (3, 131, 272, None, "large", BF16, BF16),
        (2, 1301, 272, None, "large_multicast", F32, F16),  # many tiles for each block
        (2, 8203, 16, None, "small", BF16, F32),  # pieces of several rows
        (8, 136, 272, 0, "small", F32, F32),  # tiles straddle ranks
        (4, 600, 80, 0, "small", F16, F32),  # owners take turns
        (2, 774, 48, 0, "large_multicast", F32, BF16),
        (8, 8 * 97, 16, 0, "small", BF16, F32),  # tiles left over from their turns
        (2, (3, 256), 16, 1, "small", BF16, BF16),  # turns in each of several runs
        (2, (1034, 6), 16, 1, "large", F32, F32),  # pieces straddle runs and tiles
    ],
)
def test_sums_are_in_rank_order_on_every_rank(
    ranks, rows, n, scatter_axis, variant, wire_dtype, out_dtype, implementation
):
    case = integers(rows, n, ranks, terms="bias residual")
    dtypes = {"wire_dtype": wire_dtype, "out_dtype": out_dtype}
    with tuned(variant=variant), interpreter.schedule(ranks + n, num_sms=2):
        got = case.reduce(implementation, True, scatter_axis, **dtypes)
    assert_on_every_rank(got, in_rank_order(case, **dtypes))


@on_hopper
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_many_calls_with_new_data_and_sizes_and_a_slow_rank(ranks, implementation):
    # One shot, two shots and a reduce-scatter reuse the same bytes and flags in turn.
    shapes = [(3, 80, None), (72, 32, None), (24, 48, 0)]
    with integers(72, 80, ranks).workspace(implementation) as workspace:
        options = {"workspace": workspace, "out_dtype": F32}
        calls = [
            jax.jit(integers(rows, n, ranks).sharded(implementation, axis, **options))
            for rows, n, axis in shapes
        ]
        for seed, choice in enumerate(np.random.default_rng(ranks).integers(3, size=30)):
            case = integers(*shapes[choice][:2], ranks, seed)
            with interpreter.schedule(seed, num_sms=1 + seed % 2, slow_rank=seed // 4 % ranks):
                assert_on_every_rank(calls[choice](*case.operands), in_rank_order(case, F32, F32))
        workspace.check()


@on_hopper
def test_independent_calls_and_a_loop_share_one_workspace(implementation):
    case = integers(8, 16, 8)
    with case.workspace(implementation) as workspace:
        options = {"workspace": workspace, "out_dtype": F32, "implementation": implementation}

        def body(x, w):
            def layer(factor):
                return mm.matmul_all_reduce(x * factor, w, "tp", **options)

            looped = lax.map(layer, jnp.array([16, 32], BF16))
            return jnp.stack([*(layer(2**i) for i in range(4)), *looped])

        call = on_each_rank(case, implementation, body)
        for seed in range(4):
            case = integers(8, 16, 8, seed)
            expected = (
                in_rank_order(case, F32, F32) * np.exp2(np.arange(6, dtype=F32))[:, None, None]
            )
            with interpreter.schedule(seed, num_sms=1):
                assert_same_bits(call(case.x, case.w), np.stack([expected] * 8))


@on_hopper
@pytest.mark.parametrize(("rows", "scatter_axis"), [(4, None), (68, None), (4, 0)])
def test_data_never_acts_as_a_flag(rows, scatter_axis, implementation):
    # Row by row: -0.0, NaN, a subnormal, and the bits of the round that the flags hold.
    payloads = np.array([0x80000000, 0x7FC00000, 0x00000400, 0x00000001], np.uint32).view(F32)
    codes = np.zeros((rows, 32), np.int8)
    codes[1:4, 0] = 1
    scale = np.ones((rows, 1), F32)
    scale[:4, 0] = -1, *payloads[1:]
    w = mm.QArray(np.ones((16, 32), np.int8), np.ones((1, 1), F32))
    case = Case(mm.QArray(codes, scale), w, transpose_w=True, ranks=2)
    got = np.array(case.reduce(implementation, True, scatter_axis, out_dtype=F32))
    assert np.isnan(got[1]).all()
    got[1] = payloads[1]
    assert_same_bits(got, np.tile(np.pad(payloads, (0, rows - 4))[:, None], 16))


@on_hopper
@pytest.mark.parametrize(
    ("op", "rows"),
    [(mm.matmul_all_reduce, 4), (mm.matmul_all_reduce, 40), (mm.matmul_reduce_scatter, 4)],
)
def test_a_rank_that_never_arrives(op, rows, implementation):
    case = integers(rows, 16, 4)
    with case.workspace(implementation, timeout_s=2) as workspace:
        layer = functools.partial(op, workspace=workspace, implementation=implementation)
        absent = jnp.zeros((rows if op is mm.matmul_all_reduce else rows // 4, 16), BF16)

        def all_but_rank_2(x, w):
            return lax.cond(lax.axis_index("tp") == 2, lambda: absent, lambda: layer(x, w, "tp"))

        call = on_each_rank(case, implementation, all_but_rank_2)
        assert np.isnan(np.asarray(call(case.x, case.w), F32)[[0, 1, 3]]).all()
        with pytest.raises(RuntimeError, match="rank 2 did not arrive within 2 s"):
            workspace.check()
        with pytest.raises(Exception, match="rank 2 did not arrive"):
            call(case.x, case.w).block_until_ready()


@on_hopper
def test_a_workspace_made_for_another_order_of_the_devices(implementation):
    case = integers(4, 16, 2)
    mesh = case.mesh(implementation)
    backwards = Mesh(mesh.devices[::-1], mesh.axis_names, mesh.axis_types)
    workspace = mm.PeerWorkspace.for_matmul(backwards, "tp", max_rows=4, columns=16, timeout_s=60)
    with workspace:
        got = jax.jit(case.sharded(implementation, 0, workspace=workspace))(*case.operands)
        assert np.isnan(np.asarray(got, F32)).all()
        with pytest.raises(RuntimeError, match="mesh"):
            workspace.check()


def test_the_cuda_lowering_holds_our_call_and_no_collective():
    mesh = AbstractMesh((8,), ("tp",), (AxisType.Auto,))
    workspace = mm.PeerWorkspace.for_matmul(mesh, "tp", max_rows=8192, columns=8192)
    x = jax.ShapeDtypeStruct((8192, 8 * 3584), BF16)

    def lowered(op, out_spec, workspace):
        layer = functools.partial(op, axis_name="tp", transpose_w=True, workspace=workspace)
        call = jax.jit(jax.shard_map(layer, mesh=mesh, in_specs=P(None, "tp"), out_specs=out_spec))
        text = call.trace(x, x).lower(lowering_platforms=("cuda",)).as_text()
        return re.findall(r"@jax_megamoe_(\w+)|stablehlo.(all_\w+|reduce_scatter|dot\w*)", text)

    ours = ("matmul_cuda", "")
    assert lowered(mm.matmul_all_reduce, P(), workspace) == [ours]
    assert lowered(mm.matmul_reduce_scatter, P("tp"), workspace) == [ours]
    assert lowered(mm.matmul_all_reduce, P(), None) == [ours, ("", "all_reduce")]
    assert lowered(mm.matmul_reduce_scatter, P("tp"), None) == [ours, ("", "reduce_scatter")]


@pytest.mark.parametrize("ranks", [2, 32, 72])
@pytest.mark.parametrize("rows", [1024, 65536])
def test_a_workspace_is_little_more_than_one_result(rows, ranks):
    mesh = AbstractMesh((ranks,), ("tp",))
    workspace = mm.PeerWorkspace.for_matmul(mesh, "tp", max_rows=rows, columns=8192)
    assert 1 < workspace.nbytes / (4 * rows * 8192) < 1.03
