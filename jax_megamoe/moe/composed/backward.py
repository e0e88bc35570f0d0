"""The backward pass, straight through every rounding.

It starts from the layer's inputs, so the forward pass saves nothing. It computes gate and up
again, but not down: the routing weight's gradient comes from the intermediate.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_megamoe.moe import collectives, formats
from jax_megamoe.moe.composed.branch import Branch, activate, branches, weights_of
from jax_megamoe.moe.composed.projection import Weights
from jax_megamoe.moe.composed.slots import Slots
from jax_megamoe.moe.experts import Experts, is_stacked, matrices_of
from jax_megamoe.moe.lora import LoRA
from jax_megamoe.moe.operands import Operands, Options, Tokens, as_computed
from jax_megamoe.quant import is_quantized
from jax_megamoe.quant.formats import widened
from jax_megamoe.ragged.reference import values
from jax_megamoe.runtime.axes import count_ranks

_F32 = np.dtype(jnp.float32)


class _Gradients(NamedTuple):
    """Of one branch. As a request, it holds the dtype of each that is wanted, or `None`."""

    x: Any
    slot_weights: Any
    projections: dict[str, Weights]
    activation_arguments: Any


def backward(masters: Operands, wanted: Operands, dy: jax.Array, options: Options) -> Operands:
    """The gradients that `wanted` marks, for this rank's tokens and experts."""
    # Tied to dy, nothing here can be computed early, or kept from the forward pass.
    tokens, dy = lax.optimization_barrier((masters.tokens, dy))
    operands, local = as_computed(masters._replace(tokens=tokens), options.format), options
    if options.axes:
        operands = collectives.seen_by_this_rank(operands, options)
        local = options.on_one_rank(count_ranks(options.axes))
    routed, *shared = branches(operands, local, may_fall_back=True)
    dy = collectives.gather(dy.astype(routed.dtype), options)

    dtypes = jax.tree.map(_dtype_if_wanted, masters, wanted, is_leaf=is_quantized)
    run = functools.partial(_through_chunk, dy, operands.activation_arguments, options)
    request = _request(dtypes, dtypes.tokens.weights, masters.experts, dtypes.experts, dtypes.lora)
    through = [routed.sum_over_chunks(functools.partial(run, request))]
    if masters.shared is not None:
        request = _request(
            dtypes, dtypes.tokens.shared_weights, masters.shared, dtypes.shared, None
        )
        through.append(shared[0].sum_over_chunks(functools.partial(run, request)))
    return _as_operands(through, masters, options)


def _dtype_if_wanted(operand: Any, wanted: Any) -> np.dtype | None:
    return operand.dtype if wanted is True else None


def _request(
    dtypes: Operands, slot_weights: Any, masters: Experts, experts: Experts, lora: LoRA | None
) -> _Gradients:
    projections = {name: weights_of(experts, lora, name) for name in matrices_of(masters)}
    for name, weights in projections.items():
        if not jax.tree.leaves(weights.adapter):
            projections[name] = weights._replace(adapter=None)
    return _Gradients(dtypes.tokens.x, slot_weights, projections, dtypes.activation_arguments)


def _through_chunk(
    dy: jax.Array,
    arguments: Any,
    options: Options,
    request: _Gradients,
    branch: Branch,
    slots: Slots,
) -> _Gradients:
    inward, dtype = branch.projections(slots), branch.dtype
    down = inward.pop("down")
    rows, dresults = slots.rows_of_tokens((branch.tokens.x, dy))
    weights = slots.rows_of_slots(branch.tokens.weights)[:, None]

    inputs = [projection(rows, _F32) for projection in inward.values()]
    intermediate, pull_back = jax.vjp(functools.partial(activate, options), arguments, inputs)
    intermediate = values(formats.as_rows(intermediate, options.format.rows), _F32)

    # The routing weight goes on the narrow side of down, so dy's rows are used as they are.
    unweighted = down.rows_gradient(dresults, _F32)
    dweights = (unweighted * intermediate).sum(axis=1)
    if down.weights.bias is not None:
        dweights += (widened(dresults) * down.bias_of_rows()).sum(axis=1)
    darguments, dinputs = pull_back(slots.masked(weights * unweighted))
    douts = {name: dinput.astype(dtype) for name, dinput in zip(inward, dinputs, strict=True)}

    weighted = (weights * intermediate).astype(dtype)
    dprojections = {
        name: projection.weights_gradient(
            values(rows, dtype), douts[name], request.projections[name]
        )
        for name, projection in inward.items()
    }
    dprojections["down"] = down.weights_gradient(
        weighted, dresults, request.projections["down"], weights
    )
    dx = None
    if request.x is not None:
        drows = (
            projection.rows_gradient(douts[name], dtype) for name, projection in inward.items()
        )
        dx = functools.reduce(jnp.add, map(slots.sum_by_token, drows)).astype(request.x)
    return _Gradients(
        dx,
        None if request.slot_weights is None else slots.slots_of_rows(dweights),
        dprojections,
        jax.tree.map(lambda d, wanted: None if wanted is None else d, darguments, request[-1]),
    )


def _as_operands(through: list[_Gradients], masters: Operands, options: Options) -> Operands:
    routed, shared = through[0], through[1] if len(through) > 1 else None
    dx, darguments = routed.x, routed.activation_arguments
    if shared is not None:
        dx, darguments = jax.tree.map(jnp.add, (dx, darguments), (shared.x, shared[-1]))
    dtokens = Tokens(dx, None, routed.slot_weights, None, shared and shared.slot_weights)  # type: ignore[arg-type]
    adapters = {name: weights.adapter for name, weights in routed.projections.items()}
    return Operands(
        collectives.sum_at_home(dtokens, options),
        _as_experts(routed, masters.experts, masters.layer),
        shared and masters.shared and _as_experts(shared, masters.shared, masters.layer),
        None,  # type: ignore[arg-type]
        LoRA(**adapters),
        darguments,
    )


def _as_experts(gradients: _Gradients, masters: Experts, layer: jax.Array) -> Experts:
    fields = {name: weights.matrix for name, weights in gradients.projections.items()}
    fields |= {f"{name}_bias": weights.bias for name, weights in gradients.projections.items()}
    if is_stacked(masters):
        depth = masters.up.shape[0]
        fields = jax.tree.map(
            lambda d: jnp.zeros_like(d, shape=(depth, *d.shape)).at[layer].set(d), fields
        )
    return dataclasses.replace(Experts(None, None, None), **fields)
