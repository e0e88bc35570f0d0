"""The `mega_moe` primitive: its results, its batching, and what its derivative keeps."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jax_megamoe.moe.arithmetic import Arithmetic, is_converted
from jax_megamoe.moe.composed.backward import backward
from jax_megamoe.moe.composed.chunks import capacities
from jax_megamoe.moe.exchange import choose_exchange
from jax_megamoe.moe.experts import Experts, is_stacked, matrices_of
from jax_megamoe.moe.operands import Kept, Operands, Options
from jax_megamoe.moe.paths import check_either_path, lower
from jax_megamoe.moe.turns import Sums, Work
from jax_megamoe.quant import QArray, dequantize
from jax_megamoe.quant.qtypes import E4M3
from jax_megamoe.runtime import account, kernel_call
from jax_megamoe.runtime.arguments import check_countable
from jax_megamoe.runtime.axes import are_mesh_axes, count_ranks, tracked_axes, vary_alike
from jax_megamoe.runtime.derivatives import Derivative
from jax_megamoe.runtime.primitive import define_primitive, one_call_each
from jax_megamoe.runtime.workspace import check_capacity

_Results = tuple[Any, Kept | None]
"""y and what is kept, each `None` unless the options ask for it."""


def run_moe(operands: Operands, options: Options) -> jax.Array:
    """`[T, H]`, summed over all the axes of the experts."""
    operands = _for_arithmetic(operands, options.arithmetic)
    _check_slots(operands, options)
    kernel_call.check_supported(options.implementation, check_either_path, operands, options)
    operands = vary_alike(operands, also=tracked_axes(options.axes))
    if are_mesh_axes(options.axes):
        y, _ = _bind(operands, options)
    else:  # These collectives stay outside the primitive, where `vmap` can see them.
        exchange, work = choose_exchange(operands, options), Work(operands, options)
        y = exchange.around(lambda w: Sums(_bind(w.operands, w.options)[0]), work).by_token
    return lax.psum(y, options.replicated_axes) if options.replicated_axes else y


def _for_arithmetic(operands: Operands, arithmetic: Arithmetic) -> Operands:
    """Widens tokens that the arithmetic does not take, and slices masters that it will narrow."""
    tokens = operands.tokens
    if isinstance(tokens.x, QArray) and arithmetic.rows != E4M3:
        tokens = tokens._replace(x=dequantize(tokens.x, arithmetic.results))

    def this_layer(stack: Experts) -> Experts:
        if is_stacked(stack) and is_converted(stack, arithmetic):
            return jax.tree.map(lambda leaf: leaf[operands.layer], stack)
        return stack

    return operands._replace(tokens=tokens).with_each_stack(this_layer)


def _check_slots(operands: Operands, options: Options) -> None:
    """The composed path numbers them in int32."""
    num_tokens, top_k = operands.tokens.ids.shape
    widest = max(top_k, operands.shared.num_experts if operands.shared else 0)
    slots = num_tokens * widest * count_ranks(options.token_axes)
    check_countable("slots, which are top_k for each token of all ranks and vmap axes", slots)


def _result(operands: Operands, options: Options) -> _Results:
    (num_tokens, hidden), top_k = operands.tokens.x.shape, operands.tokens.ids.shape[1]
    if options.workspace is not None:
        check_capacity(options.workspace, max_tokens=num_tokens, hidden=hidden, top_k=top_k)
    y = jax.ShapeDtypeStruct((num_tokens, hidden), options.out_dtype) if options.gives_y else None
    return y, _kept_shapes(operands, options) if options.gives_kept else None


def _kept_shapes(operands: Operands, options: Options) -> Any:
    def inward(experts: Experts, rows: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        each = jax.ShapeDtypeStruct((rows, experts.intermediate), options.backward_dtype)
        return (each,) * (len(matrices_of(experts)) - 1)

    exchange = choose_exchange(operands, options)
    stacks = filter(None, (operands.experts, operands.shared))
    return tuple(map(inward, stacks, capacities(exchange.slots, exchange.spread, operands.shared)))


def _title(operands: Operands, options: Options) -> str:
    x, up = account.spelled(operands.tokens.x), account.spelled(operands.experts.up)
    top_k, rows = operands.tokens.ids.shape[1], options.arithmetic.rows
    kept = ", keeping gate and up" if options.gives_y else ", for gate and up alone"
    title = f"mega_moe of {x} by experts of {up}, with top_k={top_k} and rows in {rows}"
    return title + kept * options.gives_kept


def _batch(operands: Operands, batched: Operands, options: Options) -> _Results:
    no_tokens: Any = None
    if not options.gives_y or any(jax.tree.leaves(batched._replace(tokens=no_tokens))):
        return one_call_each(lambda one: _bind(one, options), operands, batched)
    if options.gives_kept:  # Each backward pass sorts its own rows, and y is still one call.
        y, _ = _batch(operands, batched, dataclasses.replace(options, gives_kept=False))
        return y, _batch(operands, batched, dataclasses.replace(options, gives_y=False))[1]
    leaves, flags = jax.tree.leaves(operands), jax.tree.leaves(batched)
    size = next(len(leaf) for leaf, flag in zip(leaves, flags, strict=True) if flag)

    def as_more_tokens(leaf: jax.Array, is_batched: bool) -> jax.Array:
        leaf = leaf if is_batched else jnp.broadcast_to(leaf, (size, *leaf.shape))
        return lax.collapse(leaf, 0, 2)

    tokens = jax.tree.map(as_more_tokens, operands.tokens, batched.tokens)
    shape = (size, operands.tokens.ids.shape[-2], operands.tokens.x.shape[-1])
    if size == 0:
        return jnp.zeros(shape, options.out_dtype), None
    operands = operands._replace(tokens=tokens)
    _check_slots(operands, options)
    return _bind(operands, options)[0].reshape(shape), None


def _keeping(operands: Operands, options: Options) -> tuple[_Results, Operands]:
    """The forward pass under `grad`, and the operands of the backward pass."""
    exchange, workspace = choose_exchange(operands, options), options.workspace
    if workspace and not (workspace.axes == options.axes and exchange.is_one_all_gather):
        return _bind(operands, options), operands
    y, kept = _bind(operands, dataclasses.replace(options, gives_kept=True))
    results = y, kept if options.gives_kept else None
    return results, operands._replace(kept=checkpoint_name(kept, "moe_gate_up"))


def _pruned(options: Options, is_used: _Results) -> tuple[Options, _Results]:
    """Under `jax.checkpoint`, the first pass needs only y, and the second often does not."""
    y, kept = is_used
    gives_kept = any(jax.tree.leaves(kept))
    options = dataclasses.replace(options, gives_y=bool(y), gives_kept=gives_kept)
    return options, (y, jax.tree.map(lambda _: gives_kept, kept))


_bind = define_primitive(
    "mega_moe",
    title=_title,
    result=_result,
    lower=lower,
    batch=_batch,
    derivative=Derivative(backward, keeping=_keeping),
    pruned=_pruned,
)
