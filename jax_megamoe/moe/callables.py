"""Checks `activation=`, and makes any function into something that `jit` can take as static."""

import dataclasses
import inspect
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jax_megamoe.moe.activations import GATED, Activation, ReLU2

# What the names of such primitives start with.
_ALONG_AN_AXIS = ("reduce_sum", "reduce_prod", "reduce_m", "argm", "cum", "sort", "top_k", "dot_")
_COLLECTIVES = ("psum", "pmax", "pmin", "all_gather")


@dataclasses.dataclass(frozen=True)
class _Function:
    """Equal only while it computes the same, since an object's attributes may change."""

    function: Activation = dataclasses.field(compare=False)
    identity: Hashable
    formula: tuple[Hashable, ...] = dataclasses.field(repr=False)
    needs_whole_rows: bool

    def __call__(self, *args: Any, **keywords: Any) -> jax.Array:
        return self.function(*args, **keywords)


def as_static(
    activation: Any, is_gated: bool, width: int, axis_env: Any = None
) -> tuple[Activation, Any]:
    """The static function, and the `(args, keywords)` of a `Partial`, which are operands.

    `axis_env` has the names and sizes of the axes that will be bound only where it runs.
    """
    if not callable(activation) or isinstance(activation, type):
        raise TypeError(
            f"activation must be SwiGLU(), GeGLU(), SiTU() or a function, got {activation!r}"
        )
    if type(activation) in (GATED if is_gated else (ReLU2,)):
        return activation, None

    inputs = [jax.ShapeDtypeStruct((1, width), jnp.float32)] * (1 + is_gated)
    try:
        inspect.signature(activation).bind(*inputs)
    except TypeError as error:
        takes = (
            "(gate, up)" if is_gated else "(up) alone, as ReLU2() does: the experts have no gate"
        )
        raise TypeError(f"activation must take {takes}; got {activation!r}") from error
    arguments = None
    if isinstance(activation, jax.tree_util.Partial):
        arguments = jax.tree.map(jnp.asarray, (activation.args, activation.keywords))
        activation = activation.func
    traced = _traced(activation, arguments, inputs, axis_env)
    formula = str(traced), *(np.asarray(constant).tobytes() for constant in traced.consts)
    needs_whole_rows = _needs_whole_rows(traced.jaxpr, inputs[0].shape)
    return _Function(activation, _identity(activation), formula, needs_whole_rows), arguments


def check_splits(function: Activation, num_ranks: int) -> None:
    """Raises if parts of a row, on that many ranks, would give another result than the whole."""
    if num_ranks > 1 and isinstance(function, _Function) and function.needs_whole_rows:
        raise ValueError(
            "activation reduces along its row, of which each rank of tensor_axis has only a part: "
            "finish the reduction with a collective, such as psum, or leave tensor_axis out"
        )


def with_arguments(function: Activation, arguments: Any) -> Activation:
    """The inverse of `as_static`."""
    if arguments is None:
        return function
    return jax.tree_util.Partial(function, *arguments[0], **arguments[1])


def activate(function: Activation, arguments: Any, inputs: list[jax.Array]) -> jax.Array:
    """A user's function sees one row at a time, so no other token or padding reaches it."""
    if not isinstance(function, _Function):
        return function(*inputs)
    rows = [each[:, None] for each in inputs]
    return jax.vmap(with_arguments(function, arguments))(*rows)[:, 0].astype(jnp.float32)


def _traced(function: Activation, arguments: Any, inputs: list[Any], axis_env: Any) -> Any:
    def call(arguments: Any, inputs: list[jax.Array]) -> jax.Array:
        return with_arguments(function, arguments)(*inputs)

    trace = jax.make_jaxpr(call, axis_env=axis_env, return_shape=True)
    traced, result = trace(arguments, inputs)
    if getattr(result, "shape", None) != inputs[0].shape:
        raise ValueError(
            f"activation must keep the shape {inputs[0].shape} of its rows, got {result}"
        )
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise ValueError(
            "activation closes over a traced array: pass it as an argument, with "
            "activation=jax.tree_util.Partial(function, array)"
        )
    return traced


def _needs_whole_rows(jaxpr: core.Jaxpr, row: tuple[int, ...]) -> bool:
    steps = [(eqn.primitive.name, eqn.invars) for eqn in _equations(jaxpr)]
    return not any(name.startswith(_COLLECTIVES) for name, _ in steps) and any(
        name.startswith(_ALONG_AN_AXIS) and operands[0].aval.shape == row
        for name, operands in steps
    )


def _equations(jaxpr: core.Jaxpr) -> Iterator[Any]:
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from _equations(inner)


def _identity(function: Activation) -> Hashable:
    try:
        hash(function)
    except TypeError:
        return id(function)
    return function
