"""`explain` says what the lowering does: held against the lowered program itself."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from support.implementations import make_mesh

import jax_megamoe as mm
from jax_megamoe.explanation import of_lowering
from jax_megamoe.runtime.tuning import tuned

TOKENS, HIDDEN, TOP_K, EXPERTS = 64, 256, 2, 8


def shapes(format=None, hidden=HIDDEN):
    def make():
        gate = jnp.zeros((EXPERTS, 128, hidden), jnp.bfloat16)
        experts = mm.Experts(gate, gate, gate.mT)
        ids = jnp.zeros((TOKENS, TOP_K), jnp.int32)
        x = jnp.zeros((TOKENS, hidden), jnp.bfloat16)
        return x, ids, ids.astype(jnp.float32), experts.quantize(format) if format else experts

    return jax.eval_shape(make)


def on(platform, function, *args):
    return of_lowering(jax.jit(lambda *args: function(*args)).trace(*args), platform)


def facts(text, topic):
    return re.findall(rf"^ +{topic} +(.*)$", text, re.MULTILINE)


def step(x, ids, weights, experts, **options):
    def loss(x, experts):
        return (mm.mega_moe(x, ids, weights, experts, **options).astype(jnp.float32) ** 2).sum()

    return jax.grad(loss, (0, 1))(x, experts)


def test_a_fused_call_from_shapes_alone():
    text = mm.explain(mm.mega_moe, *shapes("nvfp4"), activation=mm.GeGLU())
    assert text.startswith("mega_moe of bfloat16[64, 256] by experts of nvfp4[8, 128, 256]")
    assert (facts(text, "path"), facts(text, "runs on")) == (["fused"], ['"cpu"'])
    assert facts(text, "declined") == [
        '"cuda", fused: it runs on cuda devices, and this call is on cpu'
    ]


def test_it_runs_nothing_and_answers_again_for_a_function_that_has_run():
    ran = []

    @jax.jit
    def f(x):
        jax.debug.callback(lambda: ran.append(1))
        return mm.matmul(x, x)

    x = jnp.ones((8, 8), jnp.bfloat16)
    first = mm.explain(f, x)
    assert not ran and facts(first, "runs on") == ['"reference"']
    assert '"cpu": XLA\'s own product is as fast for these operands' in facts(first, "declined")
    f(x).block_until_ready()
    assert mm.explain(f, x) == first


def test_a_program_without_our_ops():
    assert "no call" in mm.explain(jnp.sin, jnp.ones(3))


def test_the_composed_path_shows_why_and_its_products():
    text = mm.explain(mm.mega_moe, *shapes("int4"), activation=lambda gate, up: gate * up)
    assert facts(text, "path") == ["composed"]
    assert '"cpu", fused: it fuses no activation but' in text
    assert "\n  grouped product of bfloat16[128, 256] and int4[8, 128, 256], for mega_moe\n" in text
    assert set(facts(text, "runs on")) == {'"cpu"'}


def test_a_product_is_not_listed_inside_itself():
    text = mm.explain(mm.mega_moe, *shapes(), implementation="reference")
    assert "\n  grouped product" in text
    assert "\n    grouped product" not in text


def test_the_variant_and_scratch_are_those_of_the_program():
    traced = jax.jit(mm.mega_moe).trace(*shapes("fp8"))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    text = on("cuda", mm.mega_moe, *shapes("fp8"))
    assert facts(text, "variant") == re.findall(r'variant = "(\w+)"', program)
    size, unit = facts(text, "scratch")[0].split()
    kibibytes = int(re.search(r"tensor<(\d+)x1024xui8>", program)[1])
    assert float(size) * {"KiB": 1, "MiB": 1024}[unit] == pytest.approx(kibibytes, rel=1e-3)


def test_every_backend_that_declines_gives_its_reason():
    with pytest.warns(UserWarning, match="ragged_dot falls back"):
        x, _, _, experts = shapes("int4")
        product = functools.partial(mm.ragged_dot, transpose_rhs=True)
        text = on("tpu", product, x, experts.up, jax.ShapeDtypeStruct((EXPERTS,), jnp.int32))
    assert facts(text, "runs on") == ['"reference"']
    assert [line.split(":")[0] for line in facts(text, "declined")] == ['"cuda"', '"cpu"', '"xla"']


def test_the_backward_pass_is_listed():
    text = on("cuda", step, *shapes())
    assert text.count("mega_moe of") == 1 and "for mega_moe in the backward pass" in text
    assert set(facts(text, "runs on")) == {'"cuda"'}


def sharded(op, in_specs, out_specs, **options):
    mesh = make_mesh("cpu", (4,), ("ep",), jax.sharding.AxisType.Auto)
    function = functools.partial(op, axis_name="ep", **options)
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)


def test_the_bytes_of_an_exchange_by_collectives():
    text = mm.explain(sharded(mm.mega_moe, jax.P("ep"), jax.P("ep")), *shapes())
    # From each of 3 peers: 16 rows of 512 bytes, their ids and weights, and 16 rows of sums.
    received = 3 * 16 * (512 + 8 + 8 + 512) / 1024
    assert facts(text, "exchange") == [
        "all_gather and psum_scatter over ('ep',), in which a rank receives about "
        f"{received:.4g} KiB"
    ]
    replicated = sharded(mm.mega_moe, (jax.P(),) * 3 + (jax.P("ep"),), jax.P())
    assert facts(mm.explain(replicated, *shapes()), "exchange") == [
        "psum over ('ep',), in which a rank receives about 48 KiB"
    ]


@pytest.mark.parametrize("shared", [None, "int8"])
def test_the_sum_over_a_tensor_axis_is_in_the_dtype_of_x(shared):
    mesh = make_mesh("cpu", (4,), ("tp",), jax.sharding.AxisType.Auto)

    def layer(x, ids, weights, *stacks):
        experts, apart = jax.lax.pcast(stacks, "tp", to="varying")
        return mm.mega_moe(x, ids, weights, experts, shared=apart, tensor_axis="tp")

    on_ranks = jax.shard_map(layer, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    text = mm.explain(on_ranks, *shapes("fp8"), shared and shapes(shared)[-1])
    assert facts(text, "exchange") == ["psum over ('tp',), in which a rank receives about 48 KiB"]


def test_a_tensor_axis_of_vmap_exchanges_nothing():
    x, ids, weights, experts = shapes()
    parts = jax.tree.map(lambda w: jax.ShapeDtypeStruct((2, *w.shape), w.dtype), experts)
    layer = functools.partial(mm.mega_moe, tensor_axis="tp")
    text = mm.explain(
        jax.vmap(layer, (None, None, None, 0), axis_name="tp"), x, ids, weights, parts
    )
    assert facts(text, "path") == ["fused"] and not facts(text, "exchange")


@pytest.mark.filterwarnings("error")
def test_a_named_kernel_of_another_platform_raises_with_no_word_of_a_fallback():
    mesh = make_mesh("cpu", (4,), ("ep",), jax.sharding.AxisType.Auto)
    with mm.PeerWorkspace.for_moe(mesh, "ep", max_tokens=16, hidden=HIDDEN, top_k=TOP_K) as ws:
        layer = sharded(mm.mega_moe, jax.P("ep"), jax.P("ep"), workspace=ws, implementation="cpu")
        with pytest.raises(NotImplementedError, match="it runs on cpu devices"):
            on("cuda", layer, *shapes())


def test_a_workspace_is_used_or_said_not_to_be():
    mesh = make_mesh("cpu", (4,), ("ep",), jax.sharding.AxisType.Auto)
    with mm.PeerWorkspace.for_moe(mesh, "ep", max_tokens=16, hidden=HIDDEN, top_k=TOP_K) as ws:
        layer = functools.partial(sharded, mm.mega_moe, jax.P("ep"), jax.P("ep"), workspace=ws)
        used = mm.explain(layer(implementation="interpret"), *shapes())
        unused = mm.explain(layer(), *shapes())
    assert facts(used, "path") == ["fused with its exchange"]
    assert facts(used, "exchange")[0].startswith("through the workspace")
    assert '"cpu", fused with its exchange: it reaches no peers' in facts(unused, "declined")
    assert facts(unused, "exchange")[0].startswith("all_gather")


@pytest.mark.parametrize("variant", ["small", "large"])
def test_tuned_reaches_the_composed_products_of_a_compiled_function(variant):
    compiled = jax.jit(functools.partial(step, activation=lambda gate, up: gate * up))
    by_shape = facts(on("cuda", compiled, *shapes()), "variant")
    with tuned(variant=variant):
        chosen = facts(on("cuda", compiled, *shapes()), "variant")
    assert set(chosen) == {variant} != set(by_shape)


def test_a_variant_of_the_fused_kernel_leaves_the_products_their_own():
    by_shape = facts(on("cuda", step, *shapes()), "variant")
    with tuned(variant="large_staggered"):
        assert facts(on("cuda", step, *shapes()), "variant") == ["large_staggered", *by_shape[1:]]
    composed = functools.partial(mm.mega_moe, activation=lambda gate, up: gate * up)
    with tuned(variant="huge"), pytest.raises(ValueError, match="no variant 'huge'"):
        on("cuda", composed, *shapes())


@pytest.mark.parametrize(
    ("op", "in_specs", "out_specs", "name", "kibibytes"),
    [
        (mm.matmul_all_reduce, (jax.P(None, "ep"), jax.P("ep")), jax.P(), "psum", 48),
        (
            mm.matmul_reduce_scatter,
            (jax.P(None, "ep"), jax.P("ep")),
            jax.P("ep"),
            "psum_scatter",
            24,
        ),
        (
            mm.all_gather_matmul,
            (jax.P("ep"), jax.P(None, "ep")),
            jax.P(None, "ep"),
            "all_gather",
            24,
        ),
    ],
)
def test_the_collective_beside_a_matmul(op, in_specs, out_specs, name, kibibytes):
    x, w = (jax.ShapeDtypeStruct((rows, HIDDEN), jnp.bfloat16) for rows in (TOKENS, HIDDEN))
    assert facts(mm.explain(sharded(op, in_specs, out_specs), x, w), "exchange") == [
        f"{name} over ('ep',), in which a rank receives about {kibibytes} KiB"
    ]
