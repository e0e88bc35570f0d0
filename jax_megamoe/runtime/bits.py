"""Moves narrow floats about as integers. XLA:CPU would widen a whole array to touch one row."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

Tree = TypeVar("Tree")


def unsigned(dtype: Any) -> np.dtype:
    return np.dtype(f"uint{jax.dtypes.itemsize_bits(dtype)}")


def as_bits(array: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(array, unsigned(array.dtype))


def picked(tree: Tree, pick: Callable[[jax.Array], jax.Array]) -> Tree:
    """`pick` of each leaf, for a `pick` that only moves elements."""
    return jax.tree.map(lambda x: lax.bitcast_convert_type(pick(as_bits(x)), x.dtype), tree)
