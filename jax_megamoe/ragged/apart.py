"""A grouped product with more operands than two, as simpler ones and steps in jnp.

This is for a backend that does not take it whole. One operand is taken off at a time, and the
backend is asked again for the rest.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_megamoe.quant.qtypes import widened
from jax_megamoe.ragged.activation import through_activation
from jax_megamoe.ragged.gather import take
from jax_megamoe.ragged.operands import Gathered, Operands, Options, Product
from jax_megamoe.runtime import bits

_F32 = np.dtype(jnp.float32)


def extras(operands: Operands) -> list[str]:
    """In words, what the product has besides two plain operands."""
    has = {
        "gathered rows": any(isinstance(side, Gathered) for side in operands[:2]),
        "a second product": operands.second,
        "its adapter": operands.update,
        "the activation's gradient": operands.activated,
    }
    return [name for name in has if has[name]]


def plain(operands: Operands) -> Operands:
    """The shapes and dtypes of what is left when all is taken apart."""
    sides = jax.eval_shape(lambda sides: [_rows(side) for side in sides], operands[:2])
    return Operands(sides[0], sides[1], operands.group_sizes, operands.layer)


def multiply(operands: Operands, options: Options, bind: Callable[[Operands, Options], Any]) -> Any:
    """`bind` is the primitive."""
    lhs, rhs, sizes, _, update, second, activated = operands

    def product(operands: Operands, dtype: np.dtype) -> jax.Array:
        return bind(operands, dataclasses.replace(options, out_dtype=dtype))

    # A kernel that refuses the rest may still gather wide rows, so that goes last.
    is_gathered = isinstance(lhs, Gathered) or isinstance(rhs, Gathered)
    if is_gathered and (lhs.dtype.itemsize == 1 or not (activated or update)):
        return bind(operands._replace(lhs=_rows(lhs), rhs=_rows(rhs)), options)
    if activated:
        unweighted = product(operands._replace(activated=None), _F32)
        return through_activation(unweighted, activated, operands.group_bounds()[-1])[0]
    if update:
        main = product(operands._replace(update=None), update.main_dtype)
        narrow = Options(Product.DOT_TRANSPOSED, update.low.dtype, options.provider.lenient())
        low_rank = bind(Operands(update.low, update.factors, sizes), narrow)
        return (widened(main) + update.scale * widened(low_rank)).astype(options.out_dtype)
    assert second is not None
    terms = [Operands(a, b, sizes, operands.layer) for a, b in ((lhs, rhs), second)]
    return (product(terms[0], _F32) + product(terms[1], _F32)).astype(options.out_dtype)


def _rows(side: Any) -> Any:
    if not isinstance(side, Gathered):
        return side
    return bits.picked(side.tokens, lambda leaf: take(leaf, side.indices))
