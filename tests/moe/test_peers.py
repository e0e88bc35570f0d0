"""Expert parallelism inside the kernel, through a PeerWorkspace."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh
from support.implementations import SM90, make_mesh
from support.moe_cases import fp8_experts, random_case, to_numpy
from support.sharded_moe import run_sharded, sharded_layer
from support.tolerance import assert_same_bits

import jax_megamoe as mm
from jax_megamoe.runtime import interpreter
from jax_megamoe.runtime.tuning import tuned

on_hopper = pytest.mark.parametrize("implementation", SM90)


@contextlib.contextmanager
def peers(implementation, shape, names=("ep",), axis_name="ep", timeout_s=60):
    """Yields the arguments of `sharded_layer` for a fresh workspace, and checks it afterwards."""
    mesh = make_mesh(implementation, shape, names)
    workspace = mm.PeerWorkspace.for_moe(
        mesh, axis_name, max_tokens=96, hidden=320, top_k=4, timeout_s=timeout_s
    )
    with workspace:
        yield dict(
            mesh=mesh, axis_name=axis_name, workspace=workspace, implementation=implementation
        )


def small_case(tokens=24, seed=0):
    return random_case(tokens, 128, 64, 8, 2, seed=seed)


@on_hopper
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
def test_equals_the_one_rank_kernel_bit_for_bit(implementation, ranks):
    case = random_case(48, 320, 256, 24, 3, bias=True).but(shared=fp8_experts(1, 320, 64))
    case.ids[:3, 0] = [-1, 24, -(2**31)]
    with peers(implementation, (ranks,)) as setup:
        y = run_sharded(case, **setup)
        setup["workspace"].check()
    case.check(y, implementation)
    assert_same_bits(y, case.run(implementation))


@pytest.mark.parametrize(("ranks", "variant"), [(2, "large_multicast"), (4, "large"), (8, "small")])
def test_many_schedules(ranks, variant):
    with peers("interpret", (ranks,)) as setup, tuned(variant=variant):
        layer = sharded_layer(**setup)
        for seed in range(12):
            case = small_case(seed=seed)
            expected = case.run("interpret")
            with interpreter.schedule(seed, num_sms=1 + seed % 3, slow_rank=seed % (ranks + 1)):
                assert_same_bits(layer(*case.args, None), expected)


@on_hopper
@pytest.mark.parametrize(
    ("axis_name", "check_vma"), [("dp", True), ("ep", False), (("ep", "dp"), True)], ids=str
)
def test_meshes_with_further_axes(implementation, axis_name, check_vma):
    case = small_case()
    with peers(implementation, (2, 4), ("dp", "ep"), axis_name) as setup:
        y = run_sharded(case, tokens=P(("dp", "ep")), check_vma=check_vma, **setup)
    assert_same_bits(y, case.run(implementation))


@on_hopper
def test_lopsided_routings_at_full_capacity(implementation):
    case = random_case(4 * 96, 320, 64, 8, 4)
    all_on_rank_0 = case.but(ids=case.ids % 2)
    one_rank_skips = case.but(ids=np.where(np.arange(4 * 96)[:, None] < 96, -1, case.ids))
    all_skip = case.but(ids=np.full_like(case.ids, 8))
    with peers(implementation, (4,)) as setup:
        layer = sharded_layer(**setup)
        for routed in (all_on_rank_0, one_rank_skips, all_skip):
            assert_same_bits(layer(*routed.args, None), routed.run(implementation))


@on_hopper
def test_data_never_acts_as_a_flag(implementation):
    case = small_case()
    case = case.but(x=to_numpy(mm.quantize(case.x, jnp.float8_e4m3fn, (1, 128))))
    for token, code in enumerate([0x80, 0x01, 0xFF, 0x00]):  # -0.0, a subnormal, NaN, 0
        case.x.qvalue.view(np.uint8)[6 * token] = code
    case.x.scale[1], case.x.scale[7] = -0.0, 1e-42
    with peers(implementation, (4,)) as setup:
        y = run_sharded(case, **setup)
    assert_same_bits(y, case.run(implementation))
    assert np.isnan(np.asarray(y, float)).any(axis=1).nonzero()[0].tolist() == [12]


@on_hopper
def test_200_calls_with_changing_data_and_sizes_and_a_slow_rank(implementation):
    pool = small_case(512)
    expected, rng = pool.run(implementation), np.random.default_rng(0)
    with peers(implementation, (8,)) as setup:
        layer = sharded_layer(**setup)
        for call in range(200):
            rows = rng.choice(512, 8 * rng.choice([1, 2, 5]))
            with interpreter.schedule(call, num_sms=1, slow_rank=call // 25):
                y = layer(pool.x[rows], pool.ids[rows], pool.weights[rows], pool.experts, None)
                assert_same_bits(y, expected[rows])
        setup["workspace"].check()


def four_independent_calls(layer, x, ids, weights, *experts):
    return jnp.stack([layer(x * 2**i, (ids + i) % 8, weights, *experts) for i in range(4)], 1)


def calls_in_scan(layer, x, ids, weights, *experts):
    def step(x, shift):
        return x + layer(x, (ids + shift) % 8, weights, *experts), None

    return lax.scan(step, x, jnp.arange(3))[0]


def call_under_vmap(layer, x, ids, weights, *experts):
    return jax.vmap(lambda x: layer(x, ids, weights, *experts), out_axes=1)(jnp.stack([x, -x]))


@on_hopper
@pytest.mark.parametrize("body", [four_independent_calls, calls_in_scan, call_under_vmap])
def test_one_workspace_serves_many_calls_of_one_program(implementation, body):
    alone = jax.jit(
        functools.partial(body, functools.partial(mm.mega_moe, implementation=implementation))
    )
    with peers(implementation, (8,)) as setup:
        layer = sharded_layer(body=body, **setup)
        for seed in range(6 if body is four_independent_calls else 2):
            case = small_case(seed=seed)
            with interpreter.schedule(seed, num_sms=1):
                assert_same_bits(layer(*case.args, None), alone(*case.args))


@on_hopper
def test_a_rank_that_never_arrives(implementation):
    def all_but_rank_2(layer, x, *others):
        return lax.cond(lax.axis_index("ep") == 2, lambda: x, lambda: layer(x, *others))

    case = small_case()
    with peers(implementation, (4,), timeout_s=2) as setup:
        y = np.asarray(run_sharded(case, body=all_but_rank_2, **setup), float).reshape(4, -1)
        assert np.isnan(y[[0, 1, 3]]).all()
        with pytest.raises(RuntimeError, match="rank 2 did not arrive within 2 s"):
            setup["workspace"].check()
        with pytest.raises(Exception, match=r"rank 2 did not arrive.*cannot be used again"):
            run_sharded(case, **setup)


@pytest.mark.parametrize("implementation", [None, "reference"])
def test_other_implementations_use_the_collectives(implementation):
    case = random_case().but(shared=fp8_experts(1, 256, 64))
    with peers("cpu", (4,)) as setup:
        y = run_sharded(case, **setup | {"implementation": implementation})
    case.check(y, implementation or "cpu", partial_sums=4)


def test_replicated_tokens_use_no_workspace():
    case = random_case(100)  # More than the workspace holds.
    with peers("interpret", (2,)) as setup:
        case.check(run_sharded(case, tokens=P(), **setup), "interpret", partial_sums=2)


def lower_v4_pro(ranks, with_workspace):
    """The CUDA lowering for T = 8192, made without devices, and its workspace's bytes."""
    mesh, tokens, experts = AbstractMesh((ranks,), ("ep",)), 8192 * ranks, 48 * ranks
    workspace = mm.PeerWorkspace.for_moe(mesh, "ep", max_tokens=8192, hidden=7168, top_k=6)

    def make():
        gate, ids = jnp.zeros((experts, 3072, 7168)), jnp.zeros((tokens, 6), int)
        x = jnp.zeros((tokens, 7168), jnp.bfloat16)
        return x, ids, ids * 1.0, mm.Experts(gate, gate, gate.mT).quantize(), None

    layer = sharded_layer(mesh, workspace=workspace if with_workspace else None)
    text = layer.trace(*jax.eval_shape(make)).lower(lowering_platforms=("cuda",)).as_text()
    return text, workspace.nbytes * with_workspace


def requested_bytes(text):
    """All of our call's results: the output, and the scratch."""
    (results,) = re.findall(r"@jax_megamoe_moe_cuda.*-> \((.*)\)", text)
    sizes = re.findall(r"tensor<(\d+)x(\d+)x\D+(\d+)>", results)
    return sum(int(rows) * int(columns) * int(bits) // 8 for rows, columns, bits in sizes)


def test_the_cuda_lowering_holds_our_call_and_no_collective():
    text, _ = lower_v4_pro(8, with_workspace=True)
    assert text.count("@jax_megamoe_moe_cuda") == 1
    assert not re.search("all_gather|all_reduce|reduce_scatter|all_to_all", text)
    to_itself = str([[rank, rank] for rank in range(8)])
    assert re.findall(r"source_target_pairs = dense<(.*?)>", text) == [to_itself]


@pytest.mark.parametrize("with_workspace", [True, False], ids=["peers", "collectives"])
def test_v4_pro_takes_at_most_5_gib_a_gpu(with_workspace):
    text, workspace = lower_v4_pro(8, with_workspace)
    gathered_tokens = 0 if with_workspace else 8 * 8192 * (7168 + 56 * 4 + 6 * 8)
    assert 2**30 < workspace + gathered_tokens + requested_bytes(text) <= 5 * 2**30


@pytest.mark.parametrize("ranks", [32, 72])
def test_memory_grows_no_faster_than_the_rows(ranks):
    (text_8, workspace_8), (text, workspace) = lower_v4_pro(8, True), lower_v4_pro(ranks, True)
    assert workspace_8 <= workspace <= 1.02 * workspace_8
    assert requested_bytes(text) <= ranks / 8 * requested_bytes(text_8)
