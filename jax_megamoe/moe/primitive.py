"""The `mega_moe` primitive: its result, its lowering and its batching."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_megamoe.moe import kernel, reference
from jax_megamoe.moe.collectives import through_collectives
from jax_megamoe.moe.operands import Operands, Options
from jax_megamoe.runtime import choice
from jax_megamoe.runtime.backends import BACKENDS
from jax_megamoe.runtime.primitive import define_primitive
from jax_megamoe.runtime.workspace import check_capacity


def run_moe(operands: Operands, options: Options) -> jax.Array:
    """`[T, H]`, summed over `options.token_axes` but not over the other expert axes."""
    if options.axes and options.workspace is None:
        # These collectives stay outside the primitive, where `vmap` can see them.
        return through_collectives(_bind, operands, options)
    return _bind(operands, options)


def _result(operands: Operands, options: Options) -> jax.ShapeDtypeStruct:
    choice.check_supported(options.implementation, _refusal(operands, options))
    (num_tokens, hidden), top_k = operands.tokens.x.shape, operands.tokens.ids.shape[1]
    if options.workspace is not None:
        check_capacity(options.workspace, max_tokens=num_tokens, hidden=hidden, top_k=top_k)
    return jax.ShapeDtypeStruct((num_tokens, hidden), options.out_dtype)


def _lower(operands: Operands, options: Options, platform: str) -> jax.Array:
    chosen = choice.choose(
        "mega_moe", options.implementation, platform, _refusal(operands, options)
    )
    if options.workspace is not None and not BACKENDS[chosen].reaches_peers:
        return through_collectives(functools.partial(_compute, chosen), operands, options)
    return _compute(chosen, operands, options)


def _compute(implementation: str, operands: Operands, options: Options) -> jax.Array:
    if implementation == "reference":
        return reference.forward(operands, options)
    return kernel.moe_call(implementation, operands, options).run()["y"]


def _refusal(operands: Operands, options: Options) -> choice.Refusal:
    return functools.partial(kernel.refusal, operands=operands, options=options)


def _batch(operands: Operands, batched: Operands, options: Options) -> jax.Array:
    leaves, flags = jax.tree.leaves(operands), jax.tree.leaves(batched)
    size = next(len(leaf) for leaf, flag in zip(leaves, flags, strict=True) if flag)
    if any(jax.tree.leaves((batched.experts, batched.shared, batched.layer))):
        return _one_call_each(operands, batched, options, size)

    def as_more_tokens(leaf: jax.Array, is_batched: bool) -> jax.Array:
        leaf = leaf if is_batched else jnp.broadcast_to(leaf, (size, *leaf.shape))
        return lax.collapse(leaf, 0, 2)

    tokens = jax.tree.map(as_more_tokens, operands.tokens, batched.tokens)
    shape = (size, operands.tokens.ids.shape[-2], operands.tokens.x.shape[-1])
    if size == 0:
        return jnp.zeros(shape, options.out_dtype)
    return _bind(operands._replace(tokens=tokens), options).reshape(shape)


def _one_call_each(operands: Operands, batched: Operands, options: Options, size: int) -> jax.Array:
    def call(index: jax.Array) -> jax.Array:
        element = jax.tree.map(lambda leaf, flag: leaf[index] if flag else leaf, operands, batched)
        return _bind(element, options)

    return lax.map(call, jnp.arange(size))


_bind = define_primitive("mega_moe", result=_result, lower=_lower, batch=_batch)
