"""The Hopper kernel gives one result whatever its variant, its schedule and its chunks."""

import functools

import numpy as np
import pytest
from support.implementations import SM90
from support.moe_cases import fp8_experts, random_case
from support.tolerance import assert_same_bits

from jax_megamoe.runtime import interpreter, native
from jax_megamoe.runtime.tuning import Tuning, tuned

VARIANTS = native.load("interpret").variants["moe"]
V4_PRO_SHARE = (7168, 6, 48, 3072, 0, 0)


@functools.cache
def case_and_result(implementation):
    """Experts with no rows, part of a tile and several tiles, and more steps than stages."""
    case = random_case(150, 832, 320, 5, 3, bias=True).but(shared=fp8_experts(1, 832, 64))
    case.ids[:] = np.random.default_rng(0).choice(5, case.ids.shape, p=[0.7, 0, 0.01, 0.14, 0.15])
    y = case.run(implementation)
    case.check(y, implementation)
    return case, y


@pytest.mark.parametrize("implementation", SM90)
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_the_same_bits(implementation, variant):
    case, expected = case_and_result(implementation)
    with tuned(variant=variant):
        assert_same_bits(case.run(implementation), expected)


@pytest.mark.parametrize("implementation", SM90)
@pytest.mark.parametrize(("band", "lead"), [(1, 0), (2, 1), (3, 0), (64, 5)])
def test_tile_orders_give_the_same_bits(implementation, band, lead):
    case, expected = case_and_result(implementation)
    with tuned(variant="small", band=band, lead=lead):
        assert_same_bits(case.run(implementation), expected)


@pytest.mark.parametrize("variant", ["small", "large", "large_multicast"])
@pytest.mark.parametrize(("seed", "num_sms"), [(1, 1), (2, 7), (3, 2), (4, 16)])
def test_schedules_give_the_same_bits(variant, seed, num_sms):
    case, expected = case_and_result("interpret")
    with tuned(variant=variant), interpreter.schedule(seed, num_sms):
        assert_same_bits(case.run("interpret"), expected)


@pytest.mark.long
def test_a_whole_h100_of_blocks():
    case, expected = case_and_result("interpret")
    with interpreter.schedule(num_sms=132):
        assert_same_bits(case.run("interpret"), expected)


@pytest.mark.parametrize("implementation", SM90)
def test_chunks_give_the_same_bits(implementation):
    case, expected = case_and_result(implementation)
    needed = functools.partial(
        native.load(implementation).moe_scratch_bytes, (150, 832, 3, 5, 320, 1, 64), 0, "auto"
    )
    budget = needed(1 << 40, 1) * 2 // 3
    assert needed(budget, 1) <= budget
    with tuned(scratch_budget=budget):
        assert_same_bits(case.run(implementation), expected)


@pytest.mark.parametrize("tokens", [1, 8192, 300_000, 1 << 24])
def test_scratch_stays_within_its_budget(tokens):
    budget = Tuning().scratch_budget
    assert (
        0
        < native.load("cuda").moe_scratch_bytes((tokens, *V4_PRO_SHARE), 0, "auto", budget, 1)
        <= budget
    )


def test_an_unknown_variant_is_named():
    with tuned(variant="huge"), pytest.raises(ValueError, match="no variant 'huge'"):
        random_case().run("interpret")
