"""Checks `activation=`, and makes any function into something that `jit` can take as static."""

import dataclasses
import inspect
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_megamoe.moe.activations import FUSED, Activation, ReLU2
from jax_megamoe.moe.experts import Experts


@dataclasses.dataclass(frozen=True)
class _Function:
    """Equal only while it computes the same, since an object's attributes may change."""

    function: Activation = dataclasses.field(compare=False)
    identity: Hashable
    formula: tuple[Hashable, ...] = dataclasses.field(repr=False)

    def __call__(self, *args: Any, **keywords: Any) -> jax.Array:
        return self.function(*args, **keywords)


def checked_activation(
    activation: Any, experts: Experts, shared: Experts | None
) -> tuple[Activation, Any]:
    """The static function, and the `(args, keywords)` of a `Partial`, which are operands."""
    if not callable(activation) or isinstance(activation, type):
        raise TypeError(
            f"activation must be SwiGLU(), GeGLU(), SiTU() or a function, got {activation!r}"
        )
    is_gated = experts.gate is not None
    if shared is not None and is_gated != (shared.gate is not None):
        raise ValueError("experts and shared have one activation, so both need a gate, or neither")
    if type(activation) in (FUSED if is_gated else (ReLU2,)):
        return activation, None

    inputs = [jax.ShapeDtypeStruct((2, experts.intermediate), jnp.float32)] * (1 + is_gated)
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
    formula = _formula(activation, arguments, inputs)
    return _Function(activation, _identity(activation), formula), arguments


def _formula(function: Activation, arguments: Any, inputs: list[Any]) -> tuple[Hashable, ...]:
    def call(args: Any, keywords: Any, inputs: list[jax.Array]) -> jax.Array:
        return function(*args, *inputs, **keywords)

    traced, result = jax.make_jaxpr(call, return_shape=True)(*arguments or ((), {}), inputs)
    if getattr(result, "shape", None) != inputs[0].shape:
        raise ValueError(
            f"activation must keep the shape {inputs[0].shape} of its rows, got {result}"
        )
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise ValueError(
            "activation closes over a traced array: pass it as an argument, with "
            "activation=jax.tree_util.Partial(function, array)"
        )
    return str(traced), *(np.asarray(constant).tobytes() for constant in traced.consts)


def _identity(function: Activation) -> Hashable:
    try:
        hash(function)
    except TypeError:
        return id(function)
    return function
