"""The all-to-all, two hops, and the choice among exchanges."""

import functools
import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, ShapeDtypeStruct
from jax.sharding import AbstractMesh, AxisType
from support.exchanges import assert_close, assert_same_bits, routings, small_case, with_gradients
from support.implementations import SM90, make_mesh
from support.moe_cases import float_experts, fp8_experts, random_case, to_numpy
from support.sharded_moe import run_sharded, sharded_layer

import jax_megamoe as mm

GATHER, TO_ALL, BOTH = "all_gather", "all_to_all", ("host", "ep")


def hosts(implementation="cpu", axis_type=AxisType.Auto, shape=(4, 2)):
    return make_mesh(implementation, shape, BOTH, axis_type)


def on_one_device(x, ids, weights, experts, shared=None, **options):
    return mm.mega_moe(x, ids, weights, experts, shared=shared, **options)


def exchanges(function, *args):
    return re.findall(r"exchange +(.*)", mm.explain(function, *args))


def test_every_exchange_matches_one_device_on_sixteen_ranks():
    script = pathlib.Path(__file__).with_name("sixteen_ranks.py")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(script.parents[1])}
    printed = subprocess.check_output([sys.executable, script], env=environment, text=True)
    assert re.findall(r"(\d) hops", printed) == ["1", "0", "1", "2", "1"]


@pytest.mark.parametrize(
    ("axis_name", "tokens", "axis_type", "check_vma"),
    [
        (("ep", "host"), P(BOTH), AxisType.Explicit, True),
        ("host", P(BOTH), AxisType.Explicit, True),
        (BOTH, P("host"), AxisType.Auto, True),
        (BOTH, P("ep"), AxisType.Auto, True),
        (BOTH, P(), AxisType.Auto, True),
        ("host", P("host"), AxisType.Auto, False),
    ],
    ids=str,
)
def test_data_axes_and_replicated_tokens(axis_name, tokens, axis_type, check_vma):
    mesh, case = hosts(axis_type=axis_type), small_case(8 * 48, top_k=1)
    layer = sharded_layer(mesh, axis_name, tokens, check_vma, exchange=TO_ALL)
    shared = float_experts(2, 64, 64)
    for name, ids in routings(case, hosts=4).items():
        args = *case.but(ids=ids).args, shared
        assert_close(layer(*args), on_one_device(*args), why=name)


@pytest.mark.parametrize(
    ("format", "compute_dtype"),
    [("fp8", None), ("int4", jnp.int8), ("nvfp4", jnp.float16), (None, jnp.float8_e4m3fn)],
    ids=str,
)
def test_formats_in_several_rounds(format, compute_dtype):
    case = random_case(4 * 96, 128, 128, top_k=1, bias=True).but(compute_dtype=compute_dtype)
    experts = float_experts(8, 128, 128, bias=True)
    case = case.but(experts=to_numpy(experts.quantize(format)) if format else experts)
    case.ids[::8] = 0
    case.ids[case.ids > 1] = 7
    y = run_sharded(case, make_mesh("cpu", (4,), ("ep",)), exchange=TO_ALL)
    case.check(y, "cpu", partial_sums=2)


def test_quantised_tokens_cross_the_wire_as_bytes_and_other_experts_stay_at_home():
    case = random_case(4 * 96, top_k=1).but(shared=float_experts(1, 256, 100))
    case = case.but(x=to_numpy(mm.quantize(case.x, jnp.float8_e4m3fn, (1, 128))))
    layer = sharded_layer(make_mesh("cpu", (4,), ("ep",)), exchange=TO_ALL)
    case.check(layer(*case.args, case.shared), "cpu", partial_sums=1)
    text = layer.lower(*case.args, case.shared).as_text()
    sent = set(re.findall(r"stablehlo.all_to_all.*-> tensor<\d+x(\w+)>", text))
    assert sent == {"256xui8", "2xui32", "1xui32", "256xui16"} and "all_gather" not in text


def test_adapters_and_an_activations_arrays_over_a_tensor_axis():
    case, rng = small_case(4 * 48, top_k=1), np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, np.float32) / 8 for shape in [(16, 4, 64), (16, 64, 4)])
    others = mm.LoRA(up=(a, b), down=(a, b)), np.float32(0.7)

    def layer(x, ids, weights, experts, lora, slope, **options):
        activation = jax.tree_util.Partial(lambda s, gate, up: jnp.tanh(s * gate) * up, slope)
        return mm.mega_moe(x, ids, weights, experts, lora=lora, activation=activation, **options)

    wide, deep, whole = P("host", "ep"), P("host", None, "ep"), P("host")
    experts = mm.Experts(wide, wide, deep, wide, wide, whole)
    lora = mm.LoRA(up=(whole, wide), down=(deep, whole))
    sharded = jax.shard_map(
        functools.partial(layer, axis_name="host", tensor_axis="ep", exchange=TO_ALL),
        mesh=hosts(),
        in_specs=(whole, whole, whole, experts, lora, P()),
        out_specs=whole,
    )
    sharded, alone = with_gradients(sharded), with_gradients(layer)
    for name, ids in routings(case, hosts=4).items():
        args = *case.but(ids=ids).args, *others
        assert_close(sharded(*args), alone(*args), why=name)


def _in_a_scan_with_remat(layer, x, ids, weights, experts, shared):
    @jax.checkpoint
    def block(x, one):
        return x + layer(x, ids, weights, one, shared) / 4, None

    return jax.lax.scan(block, x, jax.tree.map(lambda w: jnp.stack([w, w[:, ::-1]]), experts))[0]


def _token_by_token(layer, x, ids, weights, experts, shared):
    return jax.vmap(layer, (0, 0, 0, None, None))(x, ids, weights, experts, shared)


def _a_gradient_for_each_half(layer, x, ids, weights, experts, shared):
    def dx(x, ids, weights):
        return jax.grad(lambda x: jnp.sin(layer(x, ids, weights, experts, shared)).sum())(x)

    halves = (each.reshape(2, -1, each.shape[-1]) for each in (x, ids, weights))
    return jax.vmap(dx)(*halves).reshape(x.shape)


@pytest.mark.parametrize(
    "body", [_in_a_scan_with_remat, _token_by_token, _a_gradient_for_each_half]
)
def test_transformations(body):
    case, mesh = small_case(4 * 96, top_k=1), make_mesh("cpu", (4,), ("ep",), AxisType.Auto)
    run = jax.jit if body is _a_gradient_for_each_half else with_gradients
    sharded = run(sharded_layer(mesh, body=body, exchange=TO_ALL))
    alone = run(functools.partial(body, on_one_device))
    for name, ids in routings(case, hosts=4).items():
        args = *case.but(ids=ids).args, None
        assert_close(sharded(*args), alone(*args), why=name)


def test_what_one_token_holds_reaches_no_other():
    case = small_case(4 * 48, top_k=1)
    layer = with_gradients(sharded_layer(hosts(), "host", exchange=TO_ALL))
    case.ids[::48] = -1  # A buffer's empty rows hold these tokens.
    clean_y, (_, _, clean_gradient, _) = layer(*case.args, None)
    case.x[::48] = case.weights[::48] = np.nan
    y, (_, _, gradient, _) = layer(*case.args, None)
    assert_same_bits((y, gradient), (clean_y, clean_gradient))


def test_a_vmap_axis_takes_any_exchange():
    case = small_case(32)
    layer = functools.partial(mm.mega_moe, axis_name="ep", exchange=TO_ALL)
    split = jax.tree.map(lambda leaf: leaf.reshape(4, -1, *leaf.shape[1:]), case.args)
    y = jax.vmap(layer, axis_name="ep")(*split)
    assert_close(y.reshape(case.x.shape), mm.mega_moe(*case.args))


@pytest.mark.parametrize("implementation", SM90)
@pytest.mark.parametrize(("exchange", "max_tokens"), [(TO_ALL, 40), (TO_ALL, 160), (GATHER, 54)])
def test_the_kernel_takes_the_hop_within_a_host(implementation, exchange, max_tokens):
    case = random_case(8 * 40, 128, 64, top_k=1).but(shared=fp8_experts(1, 128, 64))
    mesh = hosts(implementation)
    sizes = {"max_tokens": max_tokens, "hidden": 128, "top_k": 1}
    with mm.PeerWorkspace.for_moe(mesh, "ep", **sizes) as workspace:
        options = {"workspace": workspace, "implementation": implementation}
        layer = sharded_layer(mesh, BOTH, exchange=(exchange, GATHER), **options)
        first, second = exchanges(layer, *case.args, case.shared)
        assert first.startswith(exchange) and second.startswith("through the workspace")
        for ids in (case.ids, case.ids % 2):
            one = case.but(ids=ids)
            one.check(layer(*one.args, one.shared), implementation, partial_sums=2)
        workspace.check()


def test_gradients_of_two_hops_with_a_workspace():
    case, mesh = random_case(4 * 8, 128, 64), hosts(shape=(2, 2))
    with mm.PeerWorkspace.for_moe(mesh, "ep", max_tokens=8, hidden=128, top_k=2) as workspace:
        options = {"workspace": workspace, "implementation": "interpret", "exchange": TO_ALL}
        layer = sharded_layer(mesh, BOTH, **options)
        _, (dx, dweights) = with_gradients(layer)(*case.args[:3], constants=(case.experts, None))
        dy = np.asarray(jnp.cos(case.x), float)
        case.check_gradients((dx, dweights), dy, "interpret")


def deepseek(shape, tokens, **options):
    """The exchanges of DeepSeek-V3's layer, with that many tokens on each rank."""
    mesh, count = AbstractMesh(shape, BOTH, (AxisType.Auto,) * 2), tokens * shape[0] * shape[1]

    def array(*shape, dtype=jnp.bfloat16):
        return ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(BOTH)))

    layer = functools.partial(mm.mega_moe, axis_name=BOTH, **options)
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=P(BOTH), out_specs=P(BOTH))
    routing = array(count, 8, dtype=jnp.int32), array(count, 8, dtype=jnp.float32)
    experts = mm.Experts(*[array(256, 2048, 7168)] * 2, array(256, 7168, 2048))
    return mm.explain(mapped, array(count, 7168), *routing, experts)


@pytest.mark.parametrize(
    ("shape", "tokens", "expected"),
    [
        ((1, 8), 4096, GATHER),
        ((2, 8), 4096, TO_ALL),
        ((32, 8), 4096, TO_ALL),
        ((32, 8), 64, TO_ALL),
        ((32, 8), 8, GATHER),
        ((8, 8), 1, GATHER),
    ],
)
def test_the_default_follows_the_bytes(shape, tokens, expected):
    assert re.findall(r"exchange +(\w+)", deepseek(shape, tokens)) == [expected]


def test_explain_says_why():
    assert '"all_gather": it moves 20.9 times the bytes' in deepseek((32, 8), 4096)
    assert '"all_to_all": a round moves 100% as many bytes' in deepseek((32, 8), 1)


def test_the_default_counts_the_tokens_of_a_vmap_axis():
    case, mesh = small_case(16 * 256), AbstractMesh((16,), ("ep",), (AxisType.Auto,))
    layer = jax.vmap(functools.partial(mm.mega_moe, axis_name="ep"), (0, 0, 0, None))
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
    assert exchanges(mapped, *case.args)[0].startswith(TO_ALL)


@pytest.mark.parametrize(("ranks", "tokens"), [(16, 4096), (256, 4096), (256, 64), (64, 512)])
def test_even_routing_takes_one_round(ranks, tokens):
    room = int(re.search(r"rounds of (\d+)", deepseek((ranks, 1), tokens, exchange=TO_ALL))[1])
    rng, longest = np.random.default_rng(0), 0
    for _ in range(8):
        owners = rng.random((tokens, 256)).argpartition(8)[:, :8] // (256 // ranks)
        needs = np.zeros((tokens, ranks), bool)
        np.put_along_axis(needs, owners, True, axis=1)
        longest = max(longest, needs.sum(axis=0).max())
    assert room / 2 < longest <= room


@pytest.mark.parametrize(
    ("exchange", "message"),
    [
        ("ring", 'exchange must be "all_gather", "all_to_all", None, or a tuple'),
        ((TO_ALL, "ring"), "exchange must be"),
        (True, "exchange must be"),
        ((TO_ALL,), r"one entry for each axis of axis_name=\('host', 'ep'\)"),
        ((TO_ALL,) * 3, "one entry for each axis"),
    ],
    ids=str,
)
def test_bad_exchanges(exchange, message):
    with pytest.raises(ValueError, match=message):
        deepseek((2, 4), 8, exchange=exchange)


def test_a_workspace_must_be_for_the_last_axes():
    mesh = AbstractMesh((2, 4), BOTH, (AxisType.Auto,) * 2)
    workspace = mm.PeerWorkspace.for_moe(mesh, "host", max_tokens=8, hidden=7168, top_k=8)
    with pytest.raises(ValueError, match="which must end with those axes"):
        deepseek((2, 4), 8, workspace=workspace)
