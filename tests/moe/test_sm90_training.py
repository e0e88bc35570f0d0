"""The Hopper kernel keeps gate and up, fuses adapters, and takes experts without a gate."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from moe.test_sm90 import VARIANTS
from support.implementations import SM90, make_mesh
from support.kept import check_kept, operands_of, options_of, random_keep, run_keeping
from support.moe_formats import FORMS, in_every_format
from support.tolerance import assert_same_bits

import jax_megamoe as mm
from jax_megamoe.moe.kernel import Keep, moe_call
from jax_megamoe.runtime import interpreter
from jax_megamoe.runtime.choice import Refused
from jax_megamoe.runtime.tuning import tuned

EVERY_VARIANT = [(name, v) for name, variants in VARIANTS.items() for v in variants.split()]


def small_case(form, tokens=10, hidden=192, intermediate=64, experts=3):
    """With biases, a shared expert, a skipped slot, and a token that names one expert twice."""
    case = form.case(tokens, hidden, intermediate, experts, 2, bias=True)
    case.ids[0], case.ids[1, 0] = 1, -1
    return case.but(shared=form.experts(1, hidden, 192, bias=True))


def run_and_check(case, implementation):
    keep = random_keep(case)
    results = run_keeping(case, implementation, keep)
    case.check(results["y"], implementation)
    check_kept(case, implementation, keep, results)
    return results


def assert_same_results(case, actual, expected):
    """Of y, and of the kept rows that some slot names."""
    assert_same_bits(actual["y"], expected["y"])
    for name in filter(lambda name: "kept" in name, expected):
        is_shared = name.startswith("shared")
        rows, capacity, count = random_keep(case)[is_shared]
        named = rows[(rows >= 0) & (rows < capacity) & (is_shared or case.ids >= 0)]
        assert_same_bits(actual[name][named], expected[name][named])
        assert not actual[name][count:].any()


@functools.cache
def case_and_results(implementation, name, is_gated=True):
    """One expert has several tiles of rows. The depth and the ranks are shared out unevenly."""
    sizes = (1088, 64) if is_gated else (64, 320)
    case = (
        FORMS[name]
        .case(70, *sizes, 3, 2, bias=True)
        .but(shared=FORMS[name].experts(1, sizes[0], 64))
    )
    case.ids[3:] = 0
    ranks = {"gate": 8, "up": 16, "down": 8} if is_gated else {"up": 8, "down": 24}
    case = (case if is_gated else case.without_gate()).with_lora(**ranks)
    return case, run_and_check(case, implementation)


@in_every_format("fp8", "nvfp4 by f16", "bf16 in_out", "int4 zp 32", on=SM90)
def test_adapters_and_kept_rows_match_the_oracle(implementation, form):
    case = small_case(form).with_lora(gate=8, up=8, down=8)
    if case.x.dtype == np.float32:
        case = case.but(x=case.x.astype(np.float16))
    assert_same_bits(run_and_check(case, implementation)["y"], case.run(implementation))


@in_every_format("mxfp4 by e4m3", "int8 zp", on=SM90)
def test_experts_without_a_gate_match_the_oracle(implementation, form):
    case = small_case(form, intermediate=192).without_gate()
    results = run_and_check(case, implementation)
    assert set(results) == {"y", "scratch", "kept.up", "shared.kept.up"}
    assert_same_bits(results["y"], case.run(implementation))


@pytest.mark.parametrize("implementation", SM90)
@pytest.mark.parametrize(
    ("name", "x_dtype", "dtypes", "ranks"),
    [
        ("fp8", np.float16, (jnp.bfloat16, np.float16), {"gate": 24}),
        ("mxfp4 by e4m3", np.float16, (np.float16, jnp.bfloat16), {"up": 8}),
        ("int8", jnp.bfloat16, (jnp.bfloat16, np.float32), {"down": 40}),
    ],
)
def test_one_adapter_of_any_floats(implementation, name, x_dtype, dtypes, ranks):
    case = small_case(FORMS[name]).with_lora(dtypes=dtypes, **ranks)
    run_and_check(case.but(x=case.x.astype(x_dtype)), implementation)


@pytest.mark.parametrize("implementation", SM90)
@pytest.mark.parametrize("is_gated", [pytest.param(True, marks=pytest.mark.long), False])
@pytest.mark.parametrize(("name", "variant"), EVERY_VARIANT)
def test_variants_give_the_same_bits(implementation, name, variant, is_gated):
    case, expected = case_and_results(implementation, name, is_gated)
    with tuned(variant=variant), interpreter.schedule(seed=len(variant), num_sms=3):
        assert_same_results(case, run_keeping(case, implementation, random_keep(case)), expected)


@pytest.mark.parametrize("implementation", SM90)
@pytest.mark.parametrize(
    "tuning",
    [
        {"routing": "sorted_together"},
        {"scratch_budget": 1},
        {"variant": "small", "band": 1, "lead": 0, "window": 1},
    ],
    ids=str,
)
def test_routings_chunks_and_orders_give_the_same_bits(implementation, tuning):
    case, expected = case_and_results(implementation, "fp8", False)
    with tuned(**tuning), interpreter.schedule(num_sms=1):
        assert_same_results(case, run_keeping(case, implementation, random_keep(case)), expected)


@pytest.mark.parametrize("implementation", SM90)
@pytest.mark.parametrize("name", ["fp8", "int4"])
def test_a_few_tokens_get_the_bits_that_they_get_among_many(implementation, name):
    """Those are unsorted, unless they are kept."""
    case, expected = case_and_results(implementation, name)
    few = case.but(x=case.x[:5], ids=case.ids[:5], weights=case.weights[:5])
    with tuned(routing="unsorted"):
        assert_same_bits(few.run(implementation), expected["y"][:5])
        assert_same_bits(run_and_check(few, implementation)["y"], expected["y"][:5])


@pytest.mark.parametrize("implementation", SM90)
@pytest.mark.parametrize(("name", "is_gated"), [("int4", True), ("fp8", False)])
def test_ranks_keep_the_rows_of_all_their_peers(implementation, name, is_gated):
    case = small_case(FORMS[name], tokens=12)
    case = (case if is_gated else case.without_gate()).with_lora(up=8, down=8)
    routed, shared = random_keep(case)
    mesh = make_mesh(implementation, (3,), ("ep",), AxisType.Auto)
    workspace = mm.PeerWorkspace.for_moe(mesh, "ep", max_tokens=4, hidden=192, top_k=2)
    options = options_of(case, implementation, axes=("ep",), workspace=workspace)

    def on_rank(split, whole, routed_rows, shared_rows):
        own = [routed._replace(rows=routed_rows), shared._replace(rows=shared_rows)]
        return moe_call(implementation, split._replace(**whole), options, keep=own).run()

    operands = operands_of(case)
    whole = {"shared": operands.shared, "layer": operands.layer}
    specs = {"in_specs": (P("ep"), P(), P(), P("ep")), "out_specs": P("ep")}
    layer = jax.jit(jax.shard_map(on_rank, mesh=mesh, **specs))
    with workspace:
        split = operands._replace(shared=None, layer=None)
        results = jax.tree.map(np.asarray, layer(split, whole, routed.rows, shared.rows))
    assert_same_bits(results["y"], case.run(implementation))

    # The ranks' arrays lie end to end. A slot is kept by its expert's rank, or by its own.
    def end_to_end(kept, rank):
        is_kept = (kept.rows >= 0) & (kept.rows < kept.capacity)
        rows = np.where(is_kept, kept.rows + rank * kept.capacity, -1)
        return Keep(rows, 3 * kept.capacity, 2 * kept.capacity + kept.used)

    keep = [end_to_end(routed, case.ids), end_to_end(shared, np.arange(12)[:, None] // 4)]
    check_kept(case, implementation, keep, results)


@pytest.mark.parametrize("implementation", SM90)
def test_tuned_experts_without_a_gate_use_their_workspace(implementation):
    case = FORMS["bf16"].case(4, 64, 64, 2).without_gate().with_lora(up=3, down=5)
    mesh = make_mesh(implementation, (2,), ("ep",), AxisType.Auto)
    workspace = mm.PeerWorkspace.for_moe(mesh, "ep", max_tokens=2, hidden=64, top_k=2)

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
    def layer(lora, *args):
        options = {"workspace": workspace, "implementation": implementation}
        return mm.mega_moe(*args, activation=mm.ReLU2(), lora=lora, axis_name="ep", **options)

    with workspace:
        assert "fused with its exchange" in mm.explain(layer, case.lora, *case.args)
        case.check(jax.jit(layer)(case.lora, *case.args), implementation)


@pytest.mark.parametrize("implementation", SM90)
@pytest.mark.parametrize("has_layers", [True, False])
def test_adapters_beside_a_stack_of_layers(implementation, has_layers):
    case = FORMS["bf16"].case(4, 64, 64, 2).with_lora(gate=8, down=8)
    experts, lora = jax.tree.map(lambda leaf: np.stack([leaf * 0, leaf]), (case.experts, case.lora))
    lora = lora if has_layers else case.lora
    operands = operands_of(case)._replace(experts=experts, lora=lora, layer=np.int32(1))
    y = moe_call(implementation, operands, options_of(case, implementation)).run()["y"]
    case.check(y, implementation)


@pytest.mark.parametrize(
    ("x_dtype", "rank", "rows", "message"),
    [
        (np.float32, 8, None, "adapters in float32"),
        (np.float32, 0, (4, 2), "keeps gate and up .* in float32"),
        (np.float16, 520, None, "up to rank 512, got 520"),
        (np.float16, 4, None, "ranks in multiples of 8, got 4"),
        (np.float16, 0, (8, 2), "kept.rows must have 4 rows, .* got 8"),
        (np.float16, 0, (4, 1), r"kept.rows must be int32\[4,2\]"),
    ],
)
def test_refusals_give_their_reason(x_dtype, rank, rows, message):
    case = FORMS["fp8"].case(4, 64, 64, 2, dtype=x_dtype)
    case = case.with_lora(up=rank) if rank else case
    keep = [Keep(np.zeros(rows, np.int32), 8, np.int32(8))] if rows else []
    with pytest.raises(Refused, match=message):
        moe_call("interpret", operands_of(case), options_of(case, "interpret"), keep=keep)
