"""The `ragged_dot` primitive: its three products, their lowering, batching and transposes."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_megamoe.ragged import apart, partition, reference, xla
from jax_megamoe.ragged.kernel import ragged_call, result_of
from jax_megamoe.ragged.operands import Gathered, Gradients, Operands, Options, Product, Provider
from jax_megamoe.runtime import account, choice, kernel_call
from jax_megamoe.runtime.arguments import check_countable, promoted, values
from jax_megamoe.runtime.backends import NATIVE
from jax_megamoe.runtime.derivatives import Derivative
from jax_megamoe.runtime.primitive import define_primitive, one_call_each


def dot(operands: Operands, transpose_rhs: bool, out_dtype: Any, provider: Provider) -> jax.Array:
    """Each group's rows times its matrix. Rows past the last group are zero."""
    product = Product.DOT_TRANSPOSED if transpose_rhs else Product.DOT
    return _bind_checked(operands, Options(product, np.dtype(out_dtype), provider))


def outer(operands: Operands, out_dtype: Any, provider: Provider) -> jax.Array:
    """`lhs.T @ rhs` over each group's rows."""
    return _bind_checked(operands, Options(Product.OUTER, np.dtype(out_dtype), provider))


def dot_through_activation(
    operands: Operands, transpose_rhs: bool, provider: Provider
) -> Gradients:
    """Down's input gradient, taken on through `operands.activated`. It has the dtype of lhs."""
    product = Product.DOT_TRANSPOSED if transpose_rhs else Product.DOT
    return _bind_checked(operands, Options(product, operands.lhs.dtype, provider))


def _bind_checked(operands: Operands, options: Options) -> Any:
    check_countable("rows, vmap axes included", operands.lhs.shape[0])
    if not options.provider.may_fall_back:
        main = apart.plain(operands) if apart.extras(operands) else operands
        kernel_call.check_supported(options.provider.implementation, ragged_call, main, options)
    return _bind(operands, options)


def _title(operands: Operands, options: Options) -> str:
    lhs, rhs = map(account.spelled, operands[:2])
    when = " in the backward pass" if options.provider.is_backward else ""
    return f"grouped product of {lhs} and {rhs}, for {options.provider.op}{when}"


def _result(operands: Operands, options: Options) -> Any:
    rows = jax.ShapeDtypeStruct(operands.result_shape(options.product), options.out_dtype)
    if not (activated := operands.activated):
        return rows
    dweights = jax.ShapeDtypeStruct(rows.shape[:1], jnp.float32)
    intermediate = rows if activated.wants_intermediate else None
    return Gradients((rows,) * len(activated.inputs), dweights, intermediate)


def _lower(operands: Operands, options: Options, platform: str) -> Any:
    provider = options.provider

    def attempt(implementation: str) -> Any:
        if implementation in NATIVE:
            return result_of(ragged_call(implementation, operands, options).run())
        if implementation == "xla":
            return xla.multiply(operands, options, platform)
        return reference.multiply(operands, options, platform)

    choose = functools.partial(choice.first_that_takes, attempt, provider.implementation, platform)
    if not (extras := apart.extras(operands)):
        warn_as = None if platform == "cpu" else provider.op
        return choose(may_fall_back=provider.may_fall_back, warn_as=warn_as)
    try:
        return choose(among=NATIVE, path="with " + " and ".join(extras))
    except choice.Refused:
        return apart.multiply(operands, options, _bind)


def _batch(operands: Operands, batched: Operands, options: Options) -> Any:
    is_row = _marking_rows(operands)
    leaves = list(zip(*map(jax.tree.leaves, (operands, batched, is_row)), strict=True))
    only_rows = all(is_row or not is_batched for _, is_batched, is_row in leaves)
    size = next(len(leaf) for leaf, is_batched, _ in leaves if is_batched)
    if options.product is Product.OUTER or not only_rows or size == 0:
        return one_call_each(lambda one: _bind(one, options), operands, batched)

    # With the mapped axis inside the rows', each group is that many times as long.
    def merged(leaf: jax.Array, is_batched: bool, is_row: bool) -> jax.Array:
        if is_batched:
            return lax.collapse(leaf.swapaxes(0, 1), 0, 2)
        return leaf.repeat(size, axis=0) if is_row else leaf

    num_rows, sizes = operands.lhs.shape[-2], size * jnp.diff(operands.group_bounds())
    operands = jax.tree.map(merged, operands, batched, is_row)._replace(group_sizes=sizes)
    if isinstance(lhs := operands.lhs, Gathered):
        check_countable("tokens, vmap axes included", lhs.tokens.shape[0])
        indices = size * lhs.indices + jnp.tile(jnp.arange(size, dtype=jnp.int32), num_rows)
        operands = operands._replace(lhs=Gathered(lhs.tokens, indices))
    return jax.tree.map(
        lambda rows: rows.reshape(num_rows, size, *rows.shape[1:]).swapaxes(0, 1),
        _bind_checked(operands, options),
    )


def _marking_rows(operands: Operands) -> Operands:
    marks, rows = (jax.tree.map(lambda leaf, m=mark: m, operands) for mark in (False, True))
    return marks._replace(
        lhs=rows.lhs,
        update=marks.update and dataclasses.replace(marks.update, low=True),
        second=marks.second and (True, marks.second[1]),
        activated=rows.activated,
    )


def _transpose(operands: Operands, wanted: Operands, dy: jax.Array, options: Options) -> Operands:
    """The products are each other's transposes. They multiply in a dtype that holds lhs and dy."""
    lhs, rhs, sizes = operands[:3]
    dtype, provider = promoted(lhs.dtype, dy.dtype), options.provider.for_gradients()
    dy = values(dy, dtype)
    dlhs: Any = None
    drhs: Any = None
    if wanted.lhs is True and options.product is Product.OUTER:
        dlhs = dot(Operands(values(rhs, dtype), dy, sizes), True, lhs.dtype, provider)
    elif wanted.lhs is True:
        dlhs = dot(operands._replace(lhs=dy), options.product is Product.DOT, lhs.dtype, provider)
    elif options.product is Product.OUTER:
        drhs = dot(Operands(values(lhs, dtype), dy, sizes), False, rhs.dtype, provider)
    else:
        sides = (values(lhs, dtype), dy)[:: 1 if options.product is Product.DOT else -1]
        drhs = outer(Operands(sides[0], sides[1], sizes), rhs.dtype, provider)
    return operands._replace(lhs=dlhs, rhs=drhs)


_bind = define_primitive(
    "megamoe_ragged_dot",
    title=_title,
    result=_result,
    lower=_lower,
    batch=_batch,
    derivative=Derivative(_transpose, is_multilinear=True),
    partition=partition.over_auto_axes,
)
