"""Derivatives of the matmul ops.

The ops are linear in each operand, so the tangent is the same op on tangents. It is written in
plain JAX, which transposes it, collectives and replicated inputs included.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_megamoe.matmul import primitive, reference
from jax_megamoe.matmul.operands import Matrix, Operands, Options, product_shape
from jax_megamoe.quant import QArray
from jax_megamoe.runtime import axes
from jax_megamoe.runtime.arguments import values


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def differentiable_matmul(operands: Operands, options: Options) -> jax.Array:
    return primitive.matmul(operands, options)


def _jvp(
    options: Options, primals: tuple[Operands], tangents: tuple[Operands]
) -> tuple[jax.Array, jax.Array]:
    (operands,) = primals
    result = differentiable_matmul(operands, options)
    dots = Operands._make(map(_if_perturbed, tangents[0]))

    total = jnp.zeros(result.shape, jnp.float32)
    for term in (_summed_tangent(operands, dots, options), dots.bias, dots.residual):
        if term is not None:
            total += reference.spread(term, result.shape)
    return result, axes.vary_alike(total, also=axes.varying_axes(result)).astype(result.dtype)


differentiable_matmul.defjvp(_jvp, symbolic_zeros=True)


def _if_perturbed(tangent: Any) -> jax.Array | None:
    """None for an absent operand, an unperturbed one, or a `QArray`, which is a constant."""
    is_array = isinstance(tangent, jax.Array) and not isinstance(tangent, SymbolicZero)
    return tangent if is_array else None


def _summed_tangent(operands: Operands, dots: Operands, options: Options) -> jax.Array | None:
    """The tangent of the sum over ranks of `x @ w + addend`, or None if it is zero."""
    terms = []
    if dots.x is not None:
        terms.append(_product(dots.x, operands.w, options))
    if dots.w is not None:
        terms.append(_product(operands.x, dots.w, options))
    if dots.addend is not None:
        terms.append(reference.spread(dots.addend, product_shape(operands, options)))
    if not terms:
        return None
    # Not in the wire dtype: that suits activations, and gradients could underflow in it.
    partial = functools.reduce(jnp.add, (term.astype(jnp.float32) for term in terms))
    return reference.sum_over_ranks(partial.astype(options.out_dtype), options)


def _product(x: Matrix, w: Matrix, options: Options) -> jax.Array:
    """`x @ w` in the one dtype that the float operands and the result share, or else float32."""
    dtypes = {options.out_dtype, *(m.dtype for m in (x, w) if not isinstance(m, QArray))}
    dtype = dtypes.pop() if len(dtypes) == 1 else jnp.float32
    if dtype == jnp.float16 and any(isinstance(m, QArray) for m in (x, w)):
        dtype = jnp.float32  # A code times its scale may lie outside float16's range.
    x, w = values(x, dtype), values(w, dtype)
    return reference.dot(x, w, options.transpose_w, dtype)
