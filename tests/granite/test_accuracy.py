"""The FP8 layer on real weights and hidden states.

`-s` prints the rows of docs/reference/accuracy.md.
"""

import functools

import granite
import jax
import numpy as np
import pytest
from support import oracle, tolerance
from support.implementations import ALL, devices_for
from support.moe_cases import Case, to_numpy

import jax_megamoe as mm
from benchmarks import llama_cpp, perplexity
from jax_megamoe.checkpoints import experts_of, load_moe


@functools.lru_cache(maxsize=1)
def real_layer(checkpoint, layer, count):
    """A call's arguments, from the unquantised model, and both oracles' results for them."""
    model = granite.load(checkpoint, fp8_experts=False, round_dense=False, num_layers=layer + 1)
    x = np.asarray(granite.moe_inputs(model, granite.sample_text(checkpoint, count)))[layer]
    routing = mm.route(x @ model.moe.router[layer], model.settings.num_experts_per_tok)
    floats, fp8 = (experts_of(load_moe(checkpoint, layer, quantize=q)[1]) for q in (False, True))
    args = to_numpy((x, *routing, fp8))
    return args, oracle.moe(*args), oracle.moe(*args[:3], to_numpy(floats))


@pytest.mark.parametrize("implementation", ALL)
@pytest.mark.parametrize(
    ("layer", "count"),
    [(0, 16), *(pytest.param(layer, 128, marks=pytest.mark.long) for layer in (0, 12, 23))],
)
def test_a_real_layer_meets_both_tolerances(checkpoint, layer, count, implementation):
    args, same_steps, unquantised = real_layer(checkpoint, layer, count)
    case, args = Case(*args), jax.device_put(args, devices_for(implementation)[0])
    y = mm.mega_moe(*args, implementation=implementation)

    errors = [tolerance.token_errors(y, expected) for expected in (same_steps, unquantised)]
    figures = " | ".join(f"{f(e):.2%}" for e in errors for f in (np.median, np.max))
    print(f'\n| {layer} | `"{implementation}"` | {figures} |')
    case.check(y, implementation)
    tolerance.assert_tokens_close(y, unquantised, tolerance.UNQUANTISED_GRANITE)


@pytest.mark.long
def test_8_bit_formats_keep_the_perplexity_within_one_percent():
    baseline, *results = perplexity.measure(["fp8", "int8"])
    assert baseline.perplexity < 50  # a broken decoder would be just as bad with any experts
    np.testing.assert_allclose([r.perplexity for r in results], baseline.perplexity, rtol=0.01)


@pytest.mark.long
def test_the_examples_model_keeps_the_perplexity_within_two_percent():
    baseline, *results = perplexity.measure(["fp8"], windows=8, whole=True)
    np.testing.assert_allclose([r.perplexity for r in results], baseline.perplexity, rtol=0.02)


@pytest.mark.long
def test_int4_loses_no_more_than_q4_0():
    pytest.importorskip("gguf")
    _, ours, _, theirs = perplexity.measure(["int4", perplexity.Q4_0])
    assert ours.rows == theirs.rows and ours.expert_bytes == theirs.expert_bytes
    assert ours.perplexity <= theirs.perplexity * (1 + ours.error / 4)


@pytest.mark.long
def test_the_examples_4_bit_model_loses_less_than_q4_0():
    pytest.importorskip("gguf")
    _, *ours, theirs = perplexity.measure(["int4", perplexity.Q4_0], windows=8, whole=True)
    assert max(result.perplexity for result in ours) < theirs.perplexity


def test_int4_rounds_real_experts_as_q4_0_does(checkpoint):
    gguf = pytest.importorskip("gguf")
    down = np.float32(checkpoint["model.layers.12.block_sparse_moe.output_linear.weight"][:2])
    kind, theirs = gguf.GGMLQuantizationType.Q4_0, mm.dequantize(llama_cpp.q4_0(down))
    np.testing.assert_array_equal(theirs, gguf.dequantize(gguf.quantize(down, kind), kind))
    ours = mm.dequantize(mm.Experts(down, down, down).quantize("int4").down)
    assert np.mean(ours == theirs) > 0.98  # All but ties.
    assert np.linalg.norm(ours - down) < 1.001 * np.linalg.norm(theirs - down)
