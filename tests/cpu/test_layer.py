"""Whole layers on every instruction set: tile edges, chunks, and bit-for-bit invariance."""

import functools

import jax
import numpy as np
import pytest
from support.moe_cases import float_experts, fp8_experts, random_case
from support.tolerance import assert_same_bits

import jax_megamoe as mm
from jax_megamoe.runtime import native

KERNEL = native.load("cpu")
HIDDEN, INTERMEDIATE = 320, 192  # Both end in half a block.


@functools.cache
def crowded_case():
    """400 tokens give the shared experts three batches of rows each."""
    case = random_case(400, HIDDEN, INTERMEDIATE, experts=4, dtype=np.float32, bias=True)
    return case.but(shared=fp8_experts(2, HIDDEN, 64, bias=True))


def test_matches_the_oracle(instruction_set):
    crowded_case().check(crowded_case().run("cpu"), "cpu")


def test_a_token_does_not_depend_on_how_many_rows_share_its_expert(instruction_set):
    case = crowded_case().but(shared=None)
    ids = np.zeros_like(case.ids)
    ids[:, 1] = -1
    everyone = case.but(ids=ids).run("cpu")
    for count in [1, 191, 192, 193, 385]:
        chosen = np.random.default_rng(count).permutation(len(ids)) < count
        y = case.but(ids=np.where(chosen[:, None], ids, -1)).run("cpu")
        assert_same_bits(y[chosen], everyone[chosen])
        assert not y[~chosen].any()


def scratch_bytes(tokens, hidden, top_k, experts, intermediate):
    x, ids, weights, gate, down = (
        jax.ShapeDtypeStruct(*array)
        for array in (
            ((tokens, hidden), np.float32),
            ((tokens, top_k), np.int32),
            ((tokens, top_k), np.float32),
            ((experts, intermediate, hidden), np.float32),
            ((experts, hidden, intermediate), np.float32),
        )
    )
    layer = jax.jit(functools.partial(mm.mega_moe, implementation="cpu"))
    compiled = layer.lower(x, ids, weights, mm.Experts(gate, gate, down)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def test_chunks_of_tokens_give_the_same_bits():
    case, repeats = crowded_case(), 20
    scratch = [scratch_bytes(n * len(case.x), HIDDEN, 2, 4, INTERMEDIATE) for n in (1, repeats)]
    assert scratch[1] < scratch[0] * repeats / 3, "the long batch should need several chunks"
    long = case.but(**{f: np.tile(getattr(case, f), (repeats, 1)) for f in ("x", "ids", "weights")})
    assert_same_bits(long.run("cpu"), np.tile(case.run("cpu"), (repeats, 1)))


@pytest.mark.parametrize("shape", [(7168, 8, 256, 2048), (1 << 16, 32, 1024, 1 << 16)])
def test_scratch_is_bounded(shape):
    assert 0 < scratch_bytes(1, *shape) < scratch_bytes(1 << 20, *shape) <= 257 << 20


def test_other_widths_take_the_grouped_products():
    case = random_case(8, 100, 64)
    case = case.but(experts=float_experts(8, 100, 64))
    layer = jax.jit(functools.partial(mm.mega_moe, implementation="cpu"))
    program = layer.lower(*case.args).compile().as_text()
    assert "jax_megamoe_ragged_dot_cpu" in program and "jax_megamoe_moe_cpu" not in program


def test_an_unknown_instruction_set_is_refused_with_the_choices():
    with pytest.raises(ValueError, match=r"one of .*portable on this processor, got 'mmx'"):
        KERNEL.use_instruction_set("mmx")
