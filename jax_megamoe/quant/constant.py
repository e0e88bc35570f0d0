"""Refuses a gradient where it would be zero without a word."""

import functools
from typing import Any, NoReturn

import jax

_ROUNDED = (
    "a quantised array is a constant, so the gradient through it would be zero. To train, pass "
    "the floats to mega_moe or a matmul op with compute_dtype, which rounds them inside the call. "
    "If no gradient is wanted, apply jax.lax.stop_gradient before quantising."
)


def constant(tree: Any, reason: str = _ROUNDED) -> Any:
    """`tree` as it is. Differentiating it raises `TypeError(reason)`."""
    return jax.tree.map(lambda x: _guard(x, reason) if isinstance(x, jax.core.Tracer) else x, tree)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _guard(x: jax.Array, reason: str) -> jax.Array:
    return x


@_guard.defjvp
def _refuse(reason: str, primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(reason)
