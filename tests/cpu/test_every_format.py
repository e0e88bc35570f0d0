"""The expert layer in each format on each instruction set."""

import functools

import numpy as np
import pytest
from support import oracle
from support.moe_formats import FORMS
from support.tolerance import assert_same_bits

from jax_megamoe.runtime import native

KERNEL = native.load("cpu")

pytestmark = pytest.mark.parametrize("name", FORMS)


@functools.cache
def case_in(name):
    """Both widths end in half a block, and every token goes to the second of two experts."""
    case = FORMS[name].case(20, 320, 192, experts=2, top_k=1, bias=True)
    return case.but(ids=np.ones_like(case.ids))


def test_matches_the_oracle(name, instruction_set):
    case_in(name).check(case_in(name).run("cpu"), "cpu")


def test_a_token_does_not_depend_on_how_many_rows_share_its_expert(name, instruction_set):
    """Each count up to six has an inner loop of its own, and more rows decode beforehand."""
    case = case_in(name)
    everyone = case.run("cpu")
    for count in range(1, 14):
        chosen = np.random.default_rng(count).permutation(len(case.ids)) < count
        y = case.but(ids=np.where(chosen[:, None], case.ids, -1)).run("cpu")
        assert_same_bits(y[chosen], everyone[chosen])


def test_instruction_sets_agree_bit_for_bit(name):
    """Except where they round differently, as docs/internals/cpu.md lists."""
    case = case_in(name)
    rows = oracle.rows_of(case.x, case.experts, case.compute_dtype)
    sets = KERNEL.instruction_sets()
    in_pairs = ("amx", "avx512_bf16")
    apart = {"bfloat16": in_pairs, "float8_e4m3fn": in_pairs, "float32": ("portable",)}
    alike = [one for one in sets if one not in apart.get(rows, ())]
    if len(alike) < 2:
        pytest.skip("this processor has no two instruction sets that round alike")
    results = []
    try:
        for one in alike:
            KERNEL.use_instruction_set(one)
            results.append(case.run("cpu"))
    finally:
        KERNEL.use_instruction_set(sets[0])
    assert_same_bits(results[1:], results[:-1])
