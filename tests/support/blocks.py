"""Small MoE blocks, for the tests of the flax layers."""

import jax
import numpy as np
from flax import nnx

from jax_megamoe.nnx import MoE

SIZES = (128, 64, 8, 2)


def make(sizes=SIZES, **options):
    return MoE(*sizes, rngs=nnx.Rngs(0), **options)


def tokens(*shape):
    return np.random.default_rng(0).standard_normal((*shape, SIZES[0]), np.float32)


def with_trained_adapters(block):
    """With each `b` other than zero."""
    for name, param in nnx.state(block, nnx.LoRAParam).items():
        if name.endswith("_b"):
            values = np.random.default_rng(1).normal(0, 0.05, param.shape).astype(np.float32)
            getattr(block, name).set_value(jax.device_put(values, param.sharding))
    return block


def assert_trees_close(actual, wanted, tolerance=1e-5):
    for got, want in zip(*map(jax.tree.leaves, (actual, wanted)), strict=True):
        error = np.linalg.norm(np.asarray(got) - np.asarray(want))
        assert error <= tolerance * np.linalg.norm(want)
