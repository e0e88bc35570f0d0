"""Ways to turn a right float32 result into a slightly wrong bfloat16 one, in NumPy or under jit."""

import jax.numpy as jnp
import numpy as np


def rounded(values):
    return values.astype(jnp.bfloat16)


def truncated(values):
    return rounded((values.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32))


def scaled(values):
    return rounded(values * np.float32(1.008))


def without_the_last_column(values):
    return rounded(values * (np.arange(values.shape[-1]) < values.shape[-1] - 1))


ERRORS = [scaled, truncated, without_the_last_column]
