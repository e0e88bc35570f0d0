"""Derivatives of a primitive, from one function that pulls a cotangent back to its operands.

They belong to the primitive, and not to a wrapper around it, so that `vmap` merges its axis into
the rows before anything is differentiated.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_megamoe.quant import is_quantized


@dataclasses.dataclass(frozen=True)
class Derivative:
    """Integers and `QArray`s are constants.

    Attributes:
        pull_back: `(operands, wanted, cotangent, options)` gives the gradients. They and `wanted`
            have the structure of `operands`; a gradient that is not wanted may be `None`.
        is_multilinear: Whether the result is linear in each float operand. Then forward mode and
            higher orders work too, and of a wanted operand `pull_back` gets only the type.
    """

    pull_back: Callable[[Any, Any, jax.Array, Any], Any]
    is_multilinear: bool = False

    def register(self, primitive: Primitive) -> None:
        ad.primitive_jvps[primitive] = functools.partial(self._jvp, primitive)
        if self.is_multilinear:
            ad.primitive_transposes[primitive] = self._transpose

    def _jvp(self, primitive: Primitive, leaves: Any, tangents: Any, **params: Any) -> Any:
        bind = functools.partial(primitive.bind, **params)
        pairs = enumerate(zip(tangents, _can_vary(params["tree"].unflatten(leaves)), strict=True))
        moving = {i: dot for i, (dot, varies) in pairs if varies and not isinstance(dot, ad.Zero)}
        if not moving:
            result = bind(*leaves)
            return result, ad.Zero(jax.typeof(result).to_tangent_aval())
        if self.is_multilinear:
            terms = (bind(*_replaced(leaves, {i: dot})) for i, dot in moving.items())
            return bind(*leaves), functools.reduce(operator.add, terms)

        def backward(saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
            wanted = [i in moving for i in range(len(saved))]
            saved, cotangent = _first_order((saved, cotangent))
            return tuple(self._gradients(saved, cotangent, wanted, **params))

        call = jax.custom_vjp(lambda *leaves: bind(*leaves))
        call.defvjp(lambda *leaves: (bind(*leaves), leaves), backward)
        moved = {i: leaves[i] for i in moving}
        return jax.jvp(lambda moved: call(*_replaced(leaves, moved)), (moved,), (moving,))

    def _transpose(self, cotangent: Any, *leaves: Any, **params: Any) -> list[Any]:
        if isinstance(cotangent, ad.Zero):
            return [None] * len(leaves)
        wanted = [ad.is_undefined_primal(leaf) for leaf in leaves]
        known = [
            leaf.aval if unknown else leaf for leaf, unknown in zip(leaves, wanted, strict=True)
        ]
        return self._gradients(known, cotangent, wanted, **params)

    def _gradients(
        self, leaves: Any, cotangent: jax.Array, wanted: list[bool], *, tree: Any, options: Any
    ) -> list[Any]:
        flags = tree.unflatten(wanted)
        gradients = self.pull_back(tree.unflatten(leaves), flags, cotangent, options)
        found = dict(jax.tree.leaves_with_path(gradients))
        return [found[path] if flag else None for path, flag in jax.tree.leaves_with_path(flags)]


def _can_vary(operands: Any) -> list[bool]:
    return [
        not is_quantized(node) and jnp.issubdtype(leaf.dtype, jnp.floating)
        for node in jax.tree.leaves(operands, is_leaf=is_quantized)
        for leaf in jax.tree.leaves(node)
    ]


def _replaced(leaves: Sequence[Any], new: dict[int, Any]) -> list[Any]:
    return [new.get(i, leaf) for i, leaf in enumerate(leaves)]


@jax.custom_jvp
def _first_order(values: Any) -> Any:
    return values


@_first_order.defjvp
def _refuse_second_order(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "second derivatives are not supported: write the layer over mm.ragged_dot, which has them"
    )
