"""What training asks of the layer and of the grouped products, on every instruction set."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from support import kept
from support import number_formats as nf
from support.moe_formats import FORMS
from support.tolerance import assert_same_bits

import jax_megamoe as mm
from jax_megamoe.moe.arithmetic import narrowed
from jax_megamoe.moe.kernel import moe_call
from jax_megamoe.ragged import primitive
from jax_megamoe.ragged.activation import through_activation
from jax_megamoe.ragged.operands import Activated, Gathered, Operands, Provider
from jax_megamoe.runtime.choice import Refused
from jax_megamoe.runtime.tuning import Tuning

BF16, F16, F32 = nf.BF16, np.float16, np.float32
CPU = Provider("mega_moe", "cpu", Tuning())

TUNED = {
    "bf16 in_out": {"gate": 8, "up": 24, "down": 16, "dtypes": (F32, BF16)},
    "f16": {"gate": 16, "dtypes": (BF16, F32)},
    "f32": {"down": 8, "dtypes": (F16, F16)},
    "fp8": {"gate": 8, "up": 8, "down": 8},
    "int4 zp 32": {"up": 8, "down": 8},
    "int8 by int8": {"up": 8, "down": 8},
}


@functools.cache
def tuned_case(name):
    """The hidden width is more than an adapter takes at once. One expert has no gate."""
    case = FORMS[name].case(23, 1088, 192, experts=3, bias=True)
    case = case.but(shared=FORMS[name].experts(2, 1088, 64))
    return (case.without_gate() if name == "int4 zp 32" else case).with_lora(**TUNED[name])


@functools.cache
def compiled(name, keeps):
    """The kernel's own call, so that nothing can stand in for it."""
    case = tuned_case(name)
    options, keep = kept.options_of(case, "cpu"), kept.random_keep(case) if keeps else ()
    call = jax.jit(lambda operands: moe_call("cpu", operands, options, keep=keep).run())
    return lambda case: jax.tree.map(np.asarray, call(kept.operands_of(case)))


@pytest.mark.parametrize("name", TUNED)
def test_adapters_and_kept_rows(name, instruction_set):
    case = tuned_case(name)
    results = compiled(name, True)(case)
    case.check(results["y"], "cpu")
    kept.check_kept(case, "cpu", kept.random_keep(case), results)
    assert_same_bits(compiled(name, False)(case)["y"], results["y"])


def test_a_tuned_token_does_not_depend_on_how_many_rows_share_its_expert(instruction_set):
    case, run = tuned_case("fp8"), compiled("fp8", False)
    everyone = run(case)["y"]
    for count in range(1, 6):
        chosen = np.random.default_rng(count).permutation(len(case.ids)) < count
        y = run(case.but(ids=np.where(chosen[:, None], case.ids, -1)))["y"]
        assert_same_bits(y[chosen], everyone[chosen])


def test_chunks_of_tokens_keep_their_own_rows():
    short, repeats = tuned_case("bf16 in_out"), 40
    tiled = {f: np.tile(getattr(short, f), (repeats, 1)) for f in ("x", "ids", "weights")}
    case = short.but(**tiled)
    keep = kept.random_keep(case)
    results = kept.run_keeping(case, "cpu", keep)
    assert results["scratch"].nbytes < len(case.x) * 4 * 1088 * 4, "it should need several chunks"
    kept.check_kept(case, "cpu", keep, results)
    assert_same_bits(
        results["y"], np.tile(compiled("bf16 in_out", False)(short)["y"], (repeats, 1))
    )


def test_adapters_may_have_an_axis_of_layers_or_serve_them_all():
    case = FORMS["bf16"].case(5, 64, 64, experts=3).with_lora(up=8, down=8)
    options, alone = kept.options_of(case, "cpu"), kept.operands_of(case)
    run = jax.jit(lambda operands: moe_call("cpu", operands, options).run()["y"])
    stacked = functools.partial(jax.tree.map, lambda leaf: np.stack([np.zeros_like(leaf), leaf]))
    lora = dataclasses.replace(case.lora, up=stacked(case.lora.up))
    in_stack = alone._replace(experts=stacked(case.experts), lora=lora, layer=np.int32(1))
    assert_same_bits(run(in_stack), run(alone))


def test_a_rank_too_large_to_fuse_takes_the_grouped_products():
    case = FORMS["bf16"].case(5, 64, 64, experts=3).with_lora(up=264)
    with pytest.raises(Refused, match="rank up to 256, got 264"):
        moe_call("cpu", kept.operands_of(case), kept.options_of(case, "cpu"))
    case.check(case.run("cpu"), "cpu")


def test_tokens_may_be_int8_rows_already(instruction_set):
    case = tuned_case("int8 by int8")
    rows = narrowed(case.x, kept.options_of(case, "cpu").arithmetic)
    assert rows.dtype == np.int8
    run = compiled("int8 by int8", False)
    assert_same_bits(run(case.but(x=rows))["y"], run(case)["y"])


def integers(*shape, dtype=BF16):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


outer = jax.jit(functools.partial(primitive.outer, out_dtype=F32, provider=CPU))


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=np.dtype)
def test_a_weight_gradient_gathers_groups_of_any_length(dtype, instruction_set):
    """Sums stay in registers over 256 rows. An index outside the tokens is clamped."""
    sizes = np.int32([256, 0, 257, 1, 515, 33])
    ends, indices = sizes.cumsum(), np.random.default_rng(0).integers(-3, 43, sizes.sum(), np.int32)
    lhs, tokens = integers(len(indices), 523, dtype=dtype), integers(40, 577, dtype=dtype)
    rhs = tokens[indices.clip(0, 39)].astype(F32)
    groups = [slice(end - size, end) for end, size in zip(ends, sizes, strict=True)]
    expected = np.stack([lhs[rows].astype(F32).T @ rhs[rows] for rows in groups])
    np.testing.assert_array_equal(outer(Operands(lhs, Gathered(tokens, indices), sizes)), expected)


through = jax.jit(
    functools.partial(primitive.dot_through_activation, transpose_rhs=False, provider=CPU)
)


@pytest.mark.parametrize(
    "activation", [mm.SwiGLU(2, 1.702, 1), mm.GeGLU(), mm.SiTU(), mm.ReLU2()], ids=repr
)
def test_the_activations_gradient_is_that_of_jax(activation, instruction_set):
    """Some inputs lie on the clamps. The width ends inside a vector, and the groups end early."""
    dy, down, sizes = integers(9, 16, dtype=F32), integers(1, 16, 141, dtype=F32), np.int32([7])
    gate, up = integers(2, 9, 141, dtype=F32)
    inputs = (up,) if isinstance(activation, mm.ReLU2) else (gate, up)
    activated = Activated(inputs, np.linspace(-1, 2, 9, dtype=F32), activation, np.dtype(F32), True)
    expected, _ = through_activation(dy @ down[0], activated, sizes[0])
    actual = through(Operands(dy, down, sizes, activated=activated))
    for found, wanted in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-6 * np.abs(wanted).max())


def test_without_a_limit_up_has_a_slope_of_one_everywhere():
    dy, down, sizes = np.ones((1, 8), F32), np.ones((1, 8, 4), F32), np.int32([1])
    inputs = np.ones((1, 4), F32), F32([[0, np.inf, -np.inf, np.nan]])
    activated = Activated(inputs, np.ones(1, F32), mm.SwiGLU(), np.dtype(F32), False)
    _, dup = through(Operands(dy, down, sizes, activated=activated)).inputs
    np.testing.assert_allclose(dup, np.full((1, 4), 8 / (1 + np.exp(-1))), rtol=1e-6)
