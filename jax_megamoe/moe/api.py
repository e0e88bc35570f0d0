"""`mega_moe`: the whole expert layer as one op."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_megamoe.moe import checks, formats, kernel
from jax_megamoe.moe.activations import Activation, SwiGLU
from jax_megamoe.moe.experts import Experts, is_stacked
from jax_megamoe.moe.formats import Format
from jax_megamoe.moe.gradient import as_computed, differentiable_moe
from jax_megamoe.moe.grouped import routed_to_all
from jax_megamoe.moe.operands import Operands, Options, Tokens
from jax_megamoe.moe.storage import FP8
from jax_megamoe.quant import QArray, dequantize
from jax_megamoe.runtime import axes as named_axes
from jax_megamoe.runtime import choice, tuning
from jax_megamoe.runtime.workspace import PeerWorkspace, check_workspace

_PLAIN_SWIGLU = SwiGLU()


def mega_moe(
    x: Any,
    topk_ids: Any,
    topk_weights: Any,
    experts: Experts,
    *,
    activation: Activation = _PLAIN_SWIGLU,
    shared: Experts | None = None,
    compute_dtype: Any = None,
    layer: Any = None,
    axis_name: Any = None,
    num_experts: int | None = None,
    workspace: PeerWorkspace | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Sends each token through its experts, and sums their results by weight.

    Args:
        x: `[..., H]` in bfloat16, float16 or float32, or an e4m3 `QArray` in (1, 128) blocks.
        topk_ids: `[..., K]` global expert ids. One that names no expert is skipped, and a repeated
            one counts each time. No token is ever dropped.
        topk_weights: `[..., K]`.
        experts: This rank's experts, float or quantised.
        activation: `SwiGLU`, `GeGLU` or `SiTU`.
        shared: Experts that every token passes through with weight 1, the same on every rank.
        compute_dtype: What tokens and intermediates are rounded to. By default it is e4m3 for
            "fp8" experts, x's dtype for other quantised ones, and x's promoted with the weights'
            for float ones. Float experts are narrowed to it inside the call, so that gradients
            reach them. docs/moe.md has the choices.
        layer: An index, which may be traced, into experts stacked as `[layers, E, ...]`. Nothing
            is copied, as it would be by slicing.
        axis_name: The mesh axis or axes of the caller's `shard_map` over which the experts are
            sharded. Sharded tokens come back sharded, replicated ones replicated.
        num_experts: The number of experts on all ranks. Given, it catches a forgotten `axis_name`.
        workspace: Lets the kernel exchange rows with its peers itself, not by XLA's collectives.
        implementation: "cuda", "cpu", "reference" or "interpret". `None` takes the fastest that
            supports the call.

    Returns:
        An array of x's shape and dtype, or bfloat16 for a `QArray`.

    Example:
        >>> ids, weights = mm.route(x @ router, top_k=2)
        >>> y = mm.mega_moe(x, ids, weights, mm.Experts(gate, up, down).quantize())
    """
    choice.check_name(implementation)
    if not isinstance(activation, Activation):
        raise TypeError(f"activation must be SwiGLU(), GeGLU() or SiTU(), got {activation!r}")
    tokens = checks.checked_tokens(x, topk_ids, topk_weights)
    hidden = tokens.x.shape[-1]
    experts = checks.checked_experts("experts", experts, hidden)
    shared = None if shared is None else checks.checked_experts("shared", shared, hidden)
    compute_dtype = checks.checked_compute_dtype(compute_dtype, experts)
    layer = checks.checked_layer(layer, experts, shared)
    axes = named_axes.as_axes(axis_name)
    num_ranks = named_axes.count_ranks(axes)
    checks.check_num_experts(num_experts, experts.num_experts, num_ranks, bool(axes))
    if workspace is not None:
        check_workspace(workspace, "moe", axes)

    # Where JAX does not track what varies, tokens count as sharded, which is right for both.
    replicated = set(named_axes.tracked_axes(axes)) - named_axes.varying_axes(tokens)
    out_dtype = jnp.dtype(jnp.bfloat16) if isinstance(tokens.x, QArray) else tokens.x.dtype
    options = Options(
        format=formats.format_of(experts, out_dtype, compute_dtype),
        activation=activation,
        out_dtype=out_dtype,
        implementation=implementation,
        tuning=tuning.current(),
        axes=axes,
        token_axes=tuple(axis for axis in axes if axis not in replicated),
        workspace=None if replicated else workspace,
    )
    apart = shared and formats.format_apart(shared, experts, out_dtype, compute_dtype)
    return _run(Operands(tokens, experts, shared, layer), options, apart)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _run(operands: Operands, options: Options, shared_format: Format | None) -> jax.Array:
    shape = operands.tokens.x.shape
    if math.prod(shape) == 0:
        return jnp.zeros(shape, options.out_dtype)
    operands = operands._replace(tokens=_as_rows(operands.tokens))
    if operands.shared is None or shared_format is None:
        return _over_ranks(operands, options).reshape(shape)
    return _with_shared_apart(operands, operands.shared, options, shared_format).reshape(shape)


def _over_ranks(operands: Operands, options: Options) -> jax.Array:
    operands = _for_format(operands, options.format)
    operands = named_axes.vary_alike(operands, also=named_axes.tracked_axes(options.axes))
    y = differentiable_moe(operands, options)
    replicated = tuple(axis for axis in options.axes if axis not in options.token_axes)
    return lax.psum(y, replicated) if replicated else y


def _with_shared_apart(
    operands: Operands, shared: Experts, options: Options, format: Format
) -> jax.Array:
    """A launch has one format, so shared experts in another get a call of their own."""
    wide = dataclasses.replace(options, out_dtype=jnp.dtype(jnp.float32))
    routed = _over_ranks(operands._replace(shared=None), wide)
    everyone = Operands(routed_to_all(operands.tokens, shared), shared, None, operands.layer)
    alone = Options(format, wide.activation, wide.out_dtype, wide.implementation, wide.tuning)
    if alone.implementation not in (None, "reference"):
        computed = jax.eval_shape(lambda o: as_computed(_for_format(o, format), format), everyone)
        if kernel.refusal(alone.implementation, computed, alone):
            alone = dataclasses.replace(alone, implementation="reference")
    return (routed + _over_ranks(everyone, alone)).astype(options.out_dtype)


def _as_rows(tokens: Tokens) -> Tokens:
    """Merges the leading axes. With no slot at all, each token gets one that is skipped."""
    if tokens.ids.shape[-1] == 0:
        pad = [(0, 0)] * (tokens.ids.ndim - 1) + [(0, 1)]
        ids, weights = jnp.pad(tokens.ids, pad, constant_values=-1), jnp.pad(tokens.weights, pad)
        tokens = Tokens(tokens.x, ids, weights)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, leaf.shape[-1]), tokens)


def _for_format(operands: Operands, format: Format) -> Operands:
    """Widens tokens that the format does not take, and slices masters that it will narrow."""
    tokens, experts, shared, layer = operands
    if isinstance(tokens.x, QArray) and format.rows != FP8:
        tokens = tokens._replace(x=dequantize(tokens.x, format.results))

    def this_layer(stack: Any) -> Any:
        if stack is None or not is_stacked(stack) or not formats.is_converted(stack, format):
            return stack
        return jax.tree.map(lambda leaf: leaf[layer], stack)

    return Operands(tokens, this_layer(experts), this_layer(shared), layer)
