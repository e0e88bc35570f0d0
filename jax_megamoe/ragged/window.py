"""A product over some of the groups, whose rows need not start at row 0."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_megamoe.ragged.operands import Operands


def from_group(
    multiply: Callable[[Operands], jax.Array], operands: Operands, first: Any, count: int
) -> jax.Array:
    """`multiply` for `count` groups from `first` on. Those that do not exist are empty.

    The kernels start at row 0, so the rows are rotated there, and the result's rows back.
    """
    indices = jnp.clip(first, -count, len(operands.group_sizes)) + lax.iota(jnp.int32, count + 1)
    bounds = operands.group_bounds()[jnp.clip(indices, 0, len(operands.group_sizes))]

    def to_the_top(rows: Any) -> Any:
        return jax.tree.map(lambda leaf: _rotated(leaf, bounds[0]), rows)

    operands = operands._replace(lhs=to_the_top(operands.lhs), group_sizes=jnp.diff(bounds))
    if operands.rhs.ndim == 2:  # An outer product has rows on both sides, and none in its result.
        return multiply(operands._replace(rhs=to_the_top(operands.rhs)))
    result = multiply(operands)
    return _rotated(result, len(result) - bounds[0])


def _rotated(rows: jax.Array, first: jax.Array) -> jax.Array:
    indices = (lax.iota(jnp.uint32, len(rows)) + first.astype(jnp.uint32)) % jnp.uint32(len(rows))
    return rows.at[indices].get(mode="promise_in_bounds", unique_indices=True)
