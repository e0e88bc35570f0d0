"""`place_experts`, beside a search of every placement."""

import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_megamoe as mm


def skewed(shape, spread=1.0, seed=0):
    return np.round(100 * np.random.default_rng(seed).lognormal(0, spread, shape)).astype(np.int32)


def busiest(counts, placement, ranks):
    copies = np.bincount(placement)
    shares = [Fraction(int(counts[expert]), int(copies[expert])) for expert in placement]
    return max(map(sum, np.reshape(shares, (ranks, -1))))


def every_placement(experts, ranks, spare):
    """`[placements, ranks, experts]`: the part of each expert's slots that each rank takes."""
    hands = itertools.combinations_with_replacement(range(experts), experts // ranks + spare)
    hands = [np.bincount(hand, minlength=experts) for hand in hands]
    held = np.array(list(itertools.combinations_with_replacement(hands, ranks)))
    held = held[held.any(axis=1).all(axis=1)]
    return held / held.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("experts", "ranks", "spare"), [(8, 2, 0), (6, 3, 0), (4, 2, 2), (6, 3, 1), (4, 4, 1)]
)
def test_a_small_plan_is_nearly_the_best(experts, ranks, spare):
    every, excess = every_placement(experts, ranks, spare), []
    for seed, spread in enumerate([0.3, 1, 2] * 5):
        counts = skewed(experts, spread, seed)
        found = busiest(counts, mm.place_experts(counts, ranks, spare=spare), ranks)
        excess += [found / (every @ counts).max(axis=1).min() - 1]
    assert max(excess) < 0.03 and np.mean(excess) < 0.005


@pytest.mark.parametrize(("experts", "ranks", "spare"), [(256, 256, 2), (1024, 256, 1), (64, 8, 1)])
def test_a_large_plan_has_every_expert_and_is_nearly_even(experts, ranks, spare):
    counts = skewed(experts)
    placement = mm.place_experts(counts, ranks, spare=spare)
    assert placement.dtype == np.int32 and placement.shape == (experts + ranks * spare,)
    assert set(placement) == set(range(experts))
    assert busiest(counts, placement, ranks) < 1.03 * counts.sum() / ranks


@pytest.mark.parametrize("spare", [1, 2, 9])
def test_an_expert_with_all_the_slots_is_dealt_evenly(spare):
    counts = np.eye(8, dtype=int)[5] * 840
    assert busiest(counts, mm.place_experts(counts, 4, spare=spare), 4) == 210


def test_spare_places_go_to_many_experts_and_to_other_ranks():
    placement = mm.place_experts(skewed(32, spread=0.3), 8, spare=4)
    assert all(len(set(held)) == len(held) for held in placement.reshape(8, -1))
    assert np.bincount(placement).max() <= 3


def test_with_no_slots_or_one_rank_every_expert_still_has_a_place():
    assert np.bincount(mm.place_experts([0] * 4, 2, spare=2)).tolist() == [2] * 4
    assert set(mm.place_experts([5, 0, 1], 1, spare=4)) == {0, 1, 2}


def test_layers_are_planned_apart():
    counts = skewed((3, 16))
    apart = [mm.place_experts(layer, 4, spare=1) for layer in counts]
    np.testing.assert_array_equal(mm.place_experts(counts, 4, spare=1), apart)


def test_the_plan_follows_from_the_proportions_alone():
    counts = np.array([7, 7, 7, 1, 1, 30, 0, 7])
    alike = [counts.tolist(), jnp.asarray(counts, jnp.bfloat16), counts / 64, counts << 56]
    for same in alike:
        plans = (mm.place_experts(each, 4, spare=1) for each in (same, counts))
        np.testing.assert_array_equal(*plans)


@pytest.mark.parametrize(
    ("counts", "ranks", "spare", "error", "message"),
    [
        ([1, 2, 3], 2, 0, ValueError, "ranks=2 must divide the 3 experts"),
        ([1, 2], 0, 0, ValueError, "ranks must be at least 1"),
        ([1, 2], 2.0, 0, TypeError, "ranks must be an int"),
        ([1, 2], 2, -1, ValueError, "spare must be at least 0"),
        ([1, 2], 2, True, TypeError, "spare must be an int"),
        ([1, -2], 2, 0, ValueError, "finite and at least 0; got -2"),
        ([1, np.nan], 2, 0, ValueError, "finite and at least 0; got nan"),
        ([True, False], 2, 0, TypeError, "integers or floats; got bool"),
        ([], 1, 0, ValueError, r"shape \[E\] or \[layers, E\]; got \(0,\)"),
        (4, 1, 0, ValueError, r"shape \[E\] or \[layers, E\]; got \(\)"),
    ],
)
def test_bad_input_is_named(counts, ranks, spare, error, message):
    with pytest.raises(error, match=message):
        mm.place_experts(counts, ranks, spare=spare)


def test_traced_counts_are_refused():
    with pytest.raises(TypeError, match="call this outside jit"):
        jax.eval_shape(lambda counts: mm.place_experts(counts, 2), jnp.ones(4))
