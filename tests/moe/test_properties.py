"""Random shapes, routings, features, rank counts and schedules. `make test-long` draws more."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import oracle, tolerance
from support.implementations import CUDA, make_mesh
from support.moe_cases import float_experts, fp8_experts, random_case, to_numpy
from support.moe_formats import FORMS, Form
from support.properties import drawing, examples, schedules
from support.sharded_moe import run_sharded

import jax_megamoe as mm
from jax_megamoe.runtime import interpreter
from jax_megamoe.runtime.tuning import tuned

widths = st.integers(1, 7).map(lambda n: 64 * n)
tunings = st.fixed_dictionaries(
    {
        "variant": st.sampled_from(["auto", "small", "large"]),
        "window": st.integers(0, 2),
        "routing": st.sampled_from(["auto", "sorted", "sorted_together"]),
        "band": st.integers(0, 5),
        "lead": st.integers(-1, 3),
        "scratch_budget": st.sampled_from([1 << 30, 1 << 20]),
    }
)


@st.composite
def cases(draw, implementation, ranks=1):
    form = draw(st.sampled_from([form for form in FORMS.values() if form.runs_on(implementation)]))
    hidden, bias = draw(widths), draw(st.booleans())
    count, top_k = ranks * draw(st.integers(1, max(12 // ranks, 2))), draw(st.integers(1, 6))
    tokens = ranks * draw(st.integers(1, 200 // ranks))
    # Where compute_dtype or the weights settle the rows, x may be anything.
    any_x = form.compute_dtype is not None or form.weights == "fp8"
    dtypes = [jnp.bfloat16, jnp.float16, jnp.float32] if any_x else [form.x_dtype]
    dtype = draw(st.sampled_from(dtypes))
    seed = draw(st.integers(0, 1000))
    case = form.case(tokens, hidden, draw(widths), count, top_k, dtype=dtype, bias=bias, seed=seed)

    # From even to very skewed, with ids on both sides of the valid ones.
    rng = np.random.default_rng(seed)
    odds = rng.dirichlet(np.full(count + 2, draw(st.sampled_from([0.1, 1, 100]))))
    case.ids[:] = rng.choice(count + 2, case.ids.shape, p=odds) - 1
    if oracle.rows_of(case.x, case.experts, case.compute_dtype) == "float8_e4m3fn" and draw(
        st.booleans()
    ):
        case.x = to_numpy(mm.quantize(case.x, jnp.float8_e4m3fn, (1, 128)))
    if num_shared := draw(st.integers(0, 2)):
        case.shared = form.experts(num_shared, hidden, draw(widths), bias=not bias, seed=1)
    case.activation = draw(
        st.sampled_from([mm.SwiGLU(), mm.SwiGLU(2, 1.7, 1), mm.GeGLU(), mm.SiTU()])
    )
    return case


def hold(count, property_, *strategies):
    @drawing(count)
    @given(st.tuples(*strategies))
    def check(drawn):
        property_(*drawn)
        float_experts.cache_clear()
        fp8_experts.cache_clear()
        Form.experts.cache_clear()

    check()


@examples(4, 60)
def test_the_reference_is_right(count):
    hold(count, lambda case: case.check(case.run("reference"), "reference"), cases("reference"))


@examples(10, 200)
@pytest.mark.parametrize("implementation", ["cpu", "interpret", CUDA])
def test_kernels_are_right_and_ignore_the_rest_of_the_batch(implementation, count):
    def property_(case, tuning, schedule, random):
        y = case.run(implementation)
        case.check(y, implementation)
        rows = np.array(random.choices(range(len(y)), k=len(y)))
        x, ids, weights = jax.tree.map(lambda leaf: leaf[rows], case.args[:3])
        with tuned(**tuning), interpreter.schedule(**schedule):
            again = case.but(x=x, ids=ids, weights=weights).run(implementation)
        tolerance.assert_same_bits(again, y[rows])

    hold(
        count,
        property_,
        cases(implementation),
        tunings,
        schedules,
        st.randoms(use_true_random=True),
    )


@examples(6, 120)
def test_any_number_of_peers_gives_the_bits_of_one_rank(count):
    def property_(ranks_and_case, tuning, schedule):
        ranks, case = ranks_and_case
        mesh = make_mesh("interpret", (ranks,), ("ep",))
        sizes = {"max_tokens": len(case.ids) // ranks, "top_k": case.ids.shape[1]}
        workspace = mm.PeerWorkspace.for_moe(mesh, "ep", hidden=case.x.shape[1], **sizes)
        with workspace, tuned(**tuning), interpreter.schedule(**schedule):
            y = run_sharded(case, mesh, workspace=workspace, implementation="interpret")
        tolerance.assert_same_bits(y, case.run("interpret"))

    layouts = st.integers(1, 8).flatmap(
        lambda ranks: st.tuples(st.just(ranks), cases("interpret", ranks))
    )
    hold(count, property_, layouts, tunings, schedules)


@examples(60, 1500)
def test_one_changed_operand_is_refused_by_name_or_still_makes_sense(count):
    case = random_case(4, 64, 64, 2).but(experts=float_experts(2, 64, 64, bias=True))
    operands = dict(zip(["x", "topk_ids", "topk_weights"], case.args, strict=False))
    fields = dataclasses.asdict(case.experts)
    del fields["layout"]

    def property_(name, shape, dtype):
        changed = operands | fields | {name: np.zeros(shape, dtype)}
        experts = mm.Experts(*(changed.pop(field) for field in fields))
        try:
            y = jax.eval_shape(lambda: mm.mega_moe(**changed, experts=experts))
        except (ValueError, TypeError) as error:
            assert re.match(r"(x|topk_ids|topk_weights|experts\.\w+) must be ", str(error))
        else:
            assert y.shape == changed["x"].shape

    shapes = st.lists(st.sampled_from([0, 1, 2, 4, 64]), max_size=4)
    dtypes = st.sampled_from(
        [np.float32, np.float64, np.int32, bool, np.complex64, jnp.float8_e4m3fn]
    )
    hold(count, property_, st.sampled_from([*operands, *fields]), shapes, dtypes)
