"""Small layers, routings from even to worst, and their results with gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from support.moe_cases import float_experts, random_case


def small_case(tokens, experts=16, top_k=2):
    """In float32, with biases."""
    case = random_case(tokens, 64, 64, 8, top_k, dtype=np.float32)
    ids = np.random.default_rng(1).permuted(np.tile(np.arange(experts), (tokens, 1)), axis=1)
    ids = ids[:, :top_k].astype(np.int32)
    return case.but(ids=ids, experts=float_experts(experts, 64, 64, bias=True))


def routings(case, hosts):
    ids, count = case.ids, case.experts.num_experts
    odd = np.array([-1, count, 2**31 - 1, -(2**31)], np.int32)[ids % 4]
    return {
        "even": ids,
        "one expert": np.full_like(ids, count - 3),
        "one host": count - 1 - ids % (count // hosts),
        "none": np.full_like(ids, -1),
        "some skipped": np.where(np.arange(ids.size).reshape(ids.shape) % 3, ids, odd),
    }


def with_gradients(layer):
    """Of `layer(x, ids, weights, *others)`. All but the ids and `constants` get a gradient."""

    def run(x, ids, weights, *others, constants=()):
        def of_floats(x, weights, *others):
            return layer(x, ids, weights, *others, *constants)

        y, pull_back = jax.vjp(of_floats, x, weights, *others)
        return y, pull_back(jnp.cos(x).astype(y.dtype))

    return jax.jit(run)


def assert_close(actual, expected, within=1e-5, why=""):
    """Each array to that share of its largest element."""

    def check(actual, expected):
        actual, expected = (np.asarray(each, np.float32) for each in (actual, expected))
        limit = within * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, 0, limit, equal_nan=False, err_msg=why)

    jax.tree.map(check, actual, expected)


assert_same_bits = functools.partial(assert_close, within=0)
