"""Derivatives of a primitive, from one function that pulls a cotangent back to its operands.

They belong to the primitive, and not to a wrapper around it, so that `vmap` merges its axis into
the rows before anything is differentiated.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_megamoe.quant import is_quantized
from jax_megamoe.quant.constant import constant

_ADVICE = "write the layer over mm.ragged_dot, which has them"


@dataclasses.dataclass(frozen=True)
class Derivative:
    """Of a primitive's first result. Its others, integers and `QArray`s are constants.

    Attributes:
        pull_back: `(operands, wanted, cotangent, options)` gives the gradients. They and `wanted`
            have the structure of `operands`; a gradient that is not wanted may be `None`.
        is_multilinear: Whether the result is linear in each float operand. Then forward mode and
            higher orders work too, and of a wanted operand `pull_back` gets only the type.
        keeping: `(operands, options)` gives the result in the primitive's place, and the operands
            for `pull_back`, with further leaves at their end.
    """

    pull_back: Callable[[Any, Any, jax.Array, Any], Any]
    is_multilinear: bool = False
    keeping: Callable[[Any, Any], tuple[Any, Any]] | None = None

    def register(self, primitive: Primitive) -> None:
        linear = primitive if self.is_multilinear else _only_for_transposing(primitive)
        ad.primitive_jvps[primitive] = functools.partial(self._jvp, primitive, linear)
        ad.primitive_transposes[linear] = (
            self._transpose if self.is_multilinear else self._transpose_tangent
        )

    def _jvp(
        self, primitive: Primitive, linear: Primitive, leaves: Any, tangents: Any, **params: Any
    ) -> Any:
        operands = params["tree"].unflatten(leaves)
        pairs = enumerate(zip(tangents, _can_vary(operands), strict=True))
        moving = {i: dot for i, (dot, varies) in pairs if varies and not isinstance(dot, ad.Zero)}
        if moving and self.keeping:
            result, operands = self.keeping(operands, params["options"])
            results, (leaves, params["tree"]) = jax.tree.leaves(result), jax.tree.flatten(operands)
        else:
            results = primitive.bind(*leaves, **params)
        dots: list[Any] = [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]
        if moving and self.is_multilinear:
            terms = (
                linear.bind(*leaves[:i], moving[i], *leaves[i + 1 :], **params)[0] for i in moving
            )
            dots[0] = functools.reduce(operator.add, terms)
        elif moving:
            dots[0] = linear.bind(*leaves, *moving.values(), moving=tuple(moving), **params)
        return results, dots

    def _transpose(self, cotangents: Any, *leaves: Any, **params: Any) -> list[Any]:
        wanted = [ad.is_undefined_primal(leaf) for leaf in leaves]
        known = [
            leaf.aval if unknown else leaf for leaf, unknown in zip(leaves, wanted, strict=True)
        ]
        return self._gradients(known, cotangents[0], wanted, **params)

    def _transpose_tangent(
        self, cotangent: Any, *arguments: Any, moving: tuple[int, ...], **params: Any
    ) -> list[Any]:
        leaves = arguments[: -len(moving)]
        if not isinstance(cotangent, ad.Zero):
            reason = f"second derivatives are not supported: {_ADVICE}"
            leaves, cotangent = constant((leaves, cotangent), reason, NotImplementedError)
        wanted = [i in moving for i in range(len(leaves))]
        gradients = self._gradients(leaves, cotangent, wanted, **params)
        return [None] * len(leaves) + [gradients[i] for i in moving]

    def _gradients(
        self, leaves: Any, cotangent: Any, wanted: list[bool], *, tree: Any, options: Any
    ) -> list[Any]:
        if isinstance(cotangent, ad.Zero):
            return [None] * len(leaves)
        flags = tree.unflatten(wanted)
        gradients = self.pull_back(tree.unflatten(leaves), flags, cotangent, options)
        found = dict(jax.tree.leaves_with_path(gradients))
        return [found[path] if flag else None for path, flag in jax.tree.leaves_with_path(flags)]


def _only_for_transposing(primitive: Primitive) -> Primitive:
    """The tangent of `primitive`, from its operands and then the tangents of those that move."""
    tangent = Primitive(f"{primitive.name}_tangent")

    @tangent.def_abstract_eval
    def evaluate(*avals: Any, moving: tuple[int, ...], **params: Any) -> Any:
        return primitive.abstract_eval(*avals[: -len(moving)], **params)[0][0]

    def refuse(*arguments: Any, **params: Any) -> NoReturn:
        raise TypeError(f"forward-mode derivatives are not supported: {_ADVICE}")

    tangent.def_impl(refuse)
    mlir.register_lowering(tangent, refuse)
    ad.primitive_jvps[tangent] = batching.primitive_batchers[tangent] = refuse
    return tangent


def _can_vary(operands: Any) -> list[bool]:
    return [
        not is_quantized(node) and jnp.issubdtype(leaf.dtype, jnp.floating)
        for node in jax.tree.leaves(operands, is_leaf=is_quantized)
        for leaf in jax.tree.leaves(node)
    ]
