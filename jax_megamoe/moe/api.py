"""`mega_moe`: the whole expert layer as one op."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_megamoe.moe import checks
from jax_megamoe.moe.activations import Activation, SwiGLU
from jax_megamoe.moe.arithmetic import Arithmetic, arithmetic_apart, arithmetic_of
from jax_megamoe.moe.callables import as_static, check_splits
from jax_megamoe.moe.exchange import checked_exchange, only_gathers
from jax_megamoe.moe.experts import Experts
from jax_megamoe.moe.lora import LoRA, checked_lora, of_layer
from jax_megamoe.moe.operands import ExchangeName, Operands, Options, Tokens, routed_to_all
from jax_megamoe.moe.placement import checked_placement, with_places
from jax_megamoe.moe.primitive import run_moe
from jax_megamoe.quant import QArray
from jax_megamoe.quant.qtypes import widened
from jax_megamoe.runtime import axes as named_axes
from jax_megamoe.runtime import tuning
from jax_megamoe.runtime.arguments import for_partial_sums
from jax_megamoe.runtime.choice import Refused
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
    shared_weights: Any = None,
    lora: LoRA | None = None,
    tensor_axis: Any = None,
    ragged_dot: Callable[..., jax.Array] | None = None,
    exchange: ExchangeName = None,
    placement: Any = None,
) -> jax.Array:
    """Sends each token through its experts, and sums their results by weight.

    H is the hidden width, I the intermediate width, E the number of experts, and K the number that
    each token chooses. A rank is one device along the mesh axes in `axis_name`.

    Args:
        x: `[..., H]` in bfloat16, float16 or float32, or an e4m3 `QArray` in (1, 128) blocks.
        topk_ids: `[..., K]`, numbered over the experts of all ranks. An id that names no expert is
            skipped, and a repeated one counts each time. No token is ever dropped.
        topk_weights: `[..., K]`, the weight of each chosen expert.
        experts: This rank's experts, float or quantised.
        activation: `SwiGLU`, `GeGLU` or `SiTU`, or `ReLU2` for experts without a gate. The kernels
            fuse these, but not their subclasses. Any other function of `(gate, up)`, or of `up`
            alone, receives one float32 row at a time, as `[1, I]`.
        shared: Experts that every token passes through, the same on every rank. Their I and their
            format may differ from those of `experts`. In another format they get a call of their
            own, which takes the reference if the named implementation refuses it.
        compute_dtype: What tokens and intermediates are rounded to: bfloat16, float16, float32,
            or an 8-bit dtype that suits the format. The default is e4m3 for "fp8" experts, x's
            dtype for other quantised ones, and x's promoted with the weights' for float ones.
            Float experts are narrowed to it inside the call, so that gradients reach them.
        layer: An index into experts that are stacked as `[layers, E, ...]`. Unlike slicing, it
            copies nothing. A traced index wraps if it is negative, and is then clamped. `shared`
            may be stacked or not.
        axis_name: The mesh axis or axes of the caller's `shard_map` over which the experts are
            sharded. Sharded tokens come back sharded, and replicated ones replicated.
        num_experts: The number of experts on all ranks, which is checked. It is required where
            the experts differ between ranks without being sharded over `axis_name`.
        workspace: Lets the kernel itself exchange tokens between ranks, in place of XLA's
            collectives. It may cover only the last axes of `axis_name`, such as those of one host.
        implementation: "cuda", "cpu", "xla", "reference" or "interpret". `None` takes the fastest
            that supports the call.
        shared_weights: `[..., number of shared experts]`. By default each has a weight of 1.
        lora: Adapters on the routed experts, which are never merged.
        tensor_axis: The mesh axis or axes over which I is split, in the shared experts too.
            Tokens are the same along it, the result is summed over it, and `down_bias` counts once.
        ragged_dot: A function like `lax.ragged_dot_general`, to compute the grouped matmuls. It
            implies `implementation="xla"`.
        exchange: How tokens reach their experts' ranks: "all_gather", "all_to_all", or a tuple with
            one of these for each axis of `axis_name`, the outermost first. `None` chooses by the
            bytes that each would send.
        placement: Which expert lies at each position over all ranks, as `place_experts` plans it.
            `experts` then holds this rank's positions, while the ids and `num_experts` stay the
            model's. A token whose expert has no position gets NaN. Without `num_experts`, only
            negative ids count as naming no expert.

    Returns:
        An array of x's shape and dtype, or bfloat16 for a `QArray`.

    Example:
        >>> ids, weights = mm.route(x @ jnp.ones((64, 4)), top_k=2)
        >>> mm.mega_moe(x, ids, weights, experts.quantize()).shape
        (8, 64)
    """
    implementation = checks.checked_implementation(implementation, ragged_dot)
    tokens = checks.checked_tokens(x, topk_ids, topk_weights)
    hidden = tokens.x.shape[-1]
    experts = checks.checked_experts("experts", experts, hidden)
    shared = None if shared is None else checks.checked_experts("shared", shared, hidden)
    tokens = tokens._replace(
        shared_weights=checks.checked_shared_weights(shared_weights, shared, tokens)
    )
    is_gated = experts.gate is not None
    if shared is not None and is_gated != (shared.gate is not None):
        raise ValueError("experts and shared have one activation, so both need a gate, or neither")
    activation, activation_arguments = as_static(activation, is_gated, experts.intermediate)
    compute_dtype = checks.checked_compute_dtype(compute_dtype, experts)
    layer, lora = checks.checked_layer(layer, experts, shared), checked_lora(lora, experts)
    axes = named_axes.as_axes(axis_name)
    tensor_axes = checks.checked_tensor_axes(
        tensor_axis, axes, tokens, experts=experts, shared=shared
    )
    if placement is None:
        checks.check_num_experts(num_experts, experts, axes, tensor_axes)
    else:
        placement = checked_placement(placement, experts.num_experts, num_experts, axes)
    check_splits(activation, named_axes.count_ranks(tensor_axes))
    if workspace is not None:
        check_workspace(workspace, "moe", axes, may_be_last=True)

    # Where JAX does not track what varies, tokens count as sharded, which is right for both.
    replicated = set(named_axes.tracked_axes(axes)) - named_axes.varying_axes(tokens)
    out_dtype = jnp.dtype(jnp.bfloat16) if isinstance(tokens.x, QArray) else tokens.x.dtype
    options = Options(
        arithmetic=arithmetic_of(experts, out_dtype, compute_dtype),
        activation=activation,
        out_dtype=out_dtype,
        implementation=implementation,
        tuning=tuning.current(),
        axes=axes,
        token_axes=tuple(axis for axis in axes if axis not in replicated),
        workspace=None if workspace and replicated & set(workspace.axes) else workspace,
        ragged_dot=ragged_dot,
        x_dtype=out_dtype,
        tensor_axes=tensor_axes,
        exchange=checked_exchange(exchange, axes),
    )
    apart = shared and arithmetic_apart(shared, experts, out_dtype, compute_dtype)
    if shared and not only_gathers(options):  # Then a token may never come to its own rank.
        apart = apart or options.arithmetic
    operands = Operands(tokens, experts, shared, layer, lora, activation_arguments)
    return _run(operands, placement, options, apart, num_experts)


@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=True)
def _run(
    operands: Operands,
    placement: jax.Array | None,
    options: Options,
    apart: Arithmetic | None,
    num_experts: int | None,
) -> jax.Array:
    shape = operands.tokens.x.shape
    if math.prod(shape) == 0:
        return jnp.zeros(shape, options.out_dtype)
    lora = operands.lora and of_layer(operands.lora, operands.layer)
    tokens = _as_rows(operands.tokens)
    if placement is not None:
        tokens = with_places(tokens, placement, num_experts, options.token_axes)
    operands = operands._replace(tokens=tokens, lora=lora)
    out_dtype, tensor_axes = options.out_dtype, options.tensor_axes
    if options.axes or tensor_axes:
        options = dataclasses.replace(options, out_dtype=for_partial_sums(out_dtype))
    if tensor_axes:
        operands = operands.with_each_stack(functools.partial(_with_own_bias, tensor_axes))
    if operands.shared is None or apart is None:
        y = run_moe(operands, options)
    else:
        y = _with_shared_apart(operands, operands.shared, options, apart)
    return (lax.psum(y, tensor_axes) if tensor_axes else y).astype(out_dtype).reshape(shape)


def _with_own_bias(tensor_axes: named_axes.Axes, experts: Experts) -> Experts:
    """Of the ranks that hold parts of I, only the first adds `down_bias`."""
    if experts.down_bias is None:
        return experts
    bias = jnp.where(lax.axis_index(tensor_axes) == 0, experts.down_bias, 0)
    return dataclasses.replace(experts, down_bias=bias)


def _with_shared_apart(
    operands: Operands, shared: Experts, options: Options, arithmetic: Arithmetic
) -> jax.Array:
    """Shared experts get a call of their own, at the tokens' home. A launch has one arithmetic."""
    wide = dataclasses.replace(options, out_dtype=jnp.dtype(jnp.float32))
    own_tokens = operands.tokens._replace(shared_weights=None)
    on_wire = wide if only_gathers(options) else options
    routed = widened(run_moe(operands._replace(tokens=own_tokens, shared=None), on_wire))

    everyone = routed_to_all(operands.tokens, shared)
    operands = operands._replace(tokens=everyone, experts=shared, shared=None, lora=None)
    alone = dataclasses.replace(wide.on_one_rank(), arithmetic=arithmetic)
    try:
        y = run_moe(operands, alone)
    except Refused:
        y = run_moe(operands, dataclasses.replace(alone, implementation="reference"))
    return (routed + y).astype(options.out_dtype)


def _as_rows(tokens: Tokens) -> Tokens:
    """Merges the leading axes. With no slot at all, each token gets one that is skipped."""
    if tokens.ids.shape[-1] == 0:
        pad = [(0, 0)] * (tokens.ids.ndim - 1) + [(0, 1)]
        ids, weights = jnp.pad(tokens.ids, pad, constant_values=-1), jnp.pad(tokens.weights, pad)
        tokens = tokens._replace(ids=ids, weights=weights)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, leaf.shape[-1]), tokens)
