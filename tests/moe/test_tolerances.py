"""Small errors, planted in right results, must fail every implementation's tolerance."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracle, tolerance
from support.bounded import Bounded
from support.moe_cases import float_experts, random_case, to_numpy
from support.small_errors import ERRORS, rounded, truncated

import jax_megamoe as mm

# What stands in for the implementations that need a GPU.
STAND_INS = {"cuda": "interpret", "reference on a GPU": "reference"}


@functools.cache
def unrounded_result(implementation, intermediate):
    case = random_case(intermediate=intermediate, dtype=np.float32)
    return case, case.run(implementation)


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("intermediate", [64, 256])
def test_a_wrong_result_fails(intermediate, error):
    for name in tolerance.FP8:
        case, y = unrounded_result(STAND_INS.get(name, name), intermediate)
        case.check(rounded(y), name)
        with pytest.raises(AssertionError, match=r"out of bounds|off by|biased"):
            case.check(error(y), name)


def test_slots_that_are_truncated_fail_though_the_result_is_float32(monkeypatch):
    case = random_case(dtype=np.float32)

    def truncate(matrix, arithmetic):
        return Bounded.exactly(truncated(matrix.value.astype(np.float32)))

    with monkeypatch.context() as patch:
        roundings = oracle.ROUNDINGS["float8_e4m3fn"]._replace(slots=truncate)
        patch.setitem(oracle.ROUNDINGS, "float8_e4m3fn", roundings)
        y = case.expected().astype(np.float32)
    for name in tolerance.FP8:
        with pytest.raises(AssertionError, match=r"out of bounds|biased"):
            case.check(y, name)


def test_one_wrong_element_fails_in_a_token_so_wide_that_its_norm_hides_it():
    case = random_case(8, 8192, 64, experts=2, top_k=1, dtype=np.float32)
    y = case.expected().astype(np.float32)
    y[3, 5] += 2 * y[3].std()
    assert tolerance.token_errors(y, case.expected()).max() < 0.03
    for name in tolerance.FP8:
        with pytest.raises(AssertionError, match=r"out of bounds; \(3, 5\)"):
            case.check(y, name)


@functools.cache
def unrounded_gradients():
    case = random_case(2000, 128, 64, dtype=np.float32)  # Enough weights for a bias to show.
    case = case.but(experts=float_experts(8, 128, 64, bias=True), compute_dtype=jnp.float8_e4m3fn)
    dy = np.random.default_rng(1).standard_normal(case.x.shape, np.float32)

    def loss(*args):
        return (mm.mega_moe(*args, compute_dtype=case.compute_dtype) * dy).sum()

    return case, dy, to_numpy(jax.jit(jax.grad(loss, (0, 2, 3)))(*case.args))


@pytest.mark.parametrize("error", ERRORS)
def test_each_wrong_gradient_fails(error):
    case, dy, gradients = unrounded_gradients()
    for platform in ("cpu", "cuda"):
        dx, dweights, dexperts, _ = case.expected_gradients(Bounded.exactly(dy), platform)
        expected = [dx, dweights, *dexperts.values()]
        for actual, wanted in zip(jax.tree.leaves(gradients), expected, strict=True):
            tolerance.assert_gradient_within(rounded(actual), wanted)
            with pytest.raises(AssertionError, match=r"out of bounds|biased"):
                tolerance.assert_gradient_within(error(actual), wanted)
