"""The backward pass, straight through every rounding.

It starts from the layer's inputs. It needs gate and up again, but not down: the routing weight's
gradient comes from the intermediate.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_megamoe.moe import collectives
from jax_megamoe.moe.callables import activate
from jax_megamoe.moe.composed.branch import Branch, branches, weights_of
from jax_megamoe.moe.composed.projection import Rows, Weights
from jax_megamoe.moe.experts import Experts, is_stacked, matrices_of
from jax_megamoe.moe.lora import LoRA
from jax_megamoe.moe.operands import Operands, Options, Tokens, as_computed
from jax_megamoe.moe.slots import Slots
from jax_megamoe.quant import is_quantized
from jax_megamoe.quant.qtypes import widened
from jax_megamoe.runtime.arguments import for_partial_sums, promoted, values
from jax_megamoe.runtime.axes import count_ranks
from jax_megamoe.runtime.rows import as_rows

_F32 = np.dtype(jnp.float32)


class _Gradients(NamedTuple):
    """Of one branch. `None` for each that is not wanted."""

    x: Any
    slot_weights: Any
    projections: dict[str, Weights]
    activation_arguments: Any


class _Request(_Gradients):
    """The dtype of each gradient, in its place."""


def backward(masters: Operands, wanted: Operands, dy: jax.Array, options: Options) -> Operands:
    """The gradients that `wanted` marks, for this rank's tokens and experts."""
    if masters.lora is None:
        # Tied to dy, nothing here is computed early, or kept from the forward pass. With adapters,
        # that pass was composed too, and XLA is free to keep its gate and up.
        masters, dy = lax.optimization_barrier((masters, dy))
    operands, local = as_computed(masters, options.arithmetic), options
    if options.axes:
        operands = collectives.seen_by_this_rank(operands, options)
        local = options.on_one_rank(count_ranks(options.axes))
    all_branches = branches(operands, local, is_backward=True)
    dy = collectives.gather(dy.astype(all_branches[0].dtype), options)

    run = functools.partial(_through_chunk, dy, operands.activation_arguments, options)
    pairs = zip(all_branches, _requests(masters, wanted), strict=True)
    routed, *shared = (branch.sum_over_chunks(functools.partial(run, r)) for branch, r in pairs)
    return _as_operands(routed, shared[0] if shared else None, masters, options)


def _requests(masters: Operands, wanted: Operands) -> list[_Request]:
    """For each branch."""

    def dtype_if_wanted(operand: Any, is_wanted: Any) -> np.dtype | None:
        return operand.dtype if is_wanted is True else None

    dtypes = jax.tree.map(dtype_if_wanted, masters, wanted, is_leaf=is_quantized)

    def request(slot_weights: Any, experts: Experts, lora: LoRA | None) -> _Request:
        weights = {name: weights_of(experts, lora, name) for name in matrices_of(masters.experts)}
        return _Request(dtypes.tokens.x, slot_weights, weights, dtypes.activation_arguments)

    requests = [request(dtypes.tokens.weights, dtypes.experts, dtypes.lora)]
    if masters.shared is not None:
        requests.append(request(dtypes.tokens.shared_weights, dtypes.shared, None))
    return requests


def _through_chunk(
    dy: jax.Array, arguments: Any, options: Options, request: _Request, branch: Branch, slots: Slots
) -> _Gradients:
    inward, dtype, x = branch.projections(slots), branch.dtype, branch.tokens.x
    down = inward.pop("down")
    rows = branch.rows_of(x, slots)
    inputs = [projection(rows, _F32) for projection in inward.values()]
    lows = {name: projection.low(rows) for name, projection in inward.items()}
    if branch.lora is not None:
        x, dy = lax.optimization_barrier((x, dy))  # These rows are too wide to keep.
        rows = branch.rows_of(x, slots)
    dresults = branch.rows_of(dy, slots).floats
    weights = slots.rows_of_slots(branch.tokens.weights)[:, None]

    if arguments is not None:
        inputs = [slots.padded_with_first(each) for each in inputs]
    function = functools.partial(activate, options.activation)
    intermediate, pull_back = jax.vjp(function, arguments, inputs)
    rounded = Rows.of(as_rows(intermediate, options.arithmetic.rows), dtype)
    # Until it has its routing weight, a scaled row may be beyond float16's range.
    intermediate = values(rounded.rounded, for_partial_sums(dtype)).astype(_F32)

    # The routing weight goes on the narrow side of down, so dy's rows are used as they are.
    unweighted = down.rows_gradient(dresults, _F32)
    dweights = (unweighted * intermediate).sum(axis=1)
    if down.weights.bias is not None:
        dweights += (widened(dresults) * down.bias_of_rows()).sum(axis=1)
    darguments, dinputs = pull_back(slots.padded_with_zeros(weights * unweighted))
    douts = {name: dinput.astype(dtype) for name, dinput in zip(inward, dinputs, strict=True)}

    dprojections = {
        name: each.weights_gradient(rows.floats, lows[name], douts[name], request.projections[name])
        for name, each in inward.items()
    }
    dprojections["down"] = down.weights_gradient(
        intermediate, down.low(rounded), dresults, request.projections["down"], weights
    )
    dx = None
    if request.x is not None:
        drows = (
            projection.rows_gradient(douts[name], dtype) for name, projection in inward.items()
        )
        dx = functools.reduce(jnp.add, map(slots.sum_by_token, drows))
        dx = dx.astype(for_partial_sums(promoted(request.x, dtype)))

    def if_wanted(gradient: jax.Array, wanted: Any) -> jax.Array | None:
        return None if wanted is None else jnp.where(slots.group_sizes.any(), gradient, 0)

    dslots = None if request.slot_weights is None else slots.slots_of_rows(dweights)
    darguments = jax.tree.map(if_wanted, darguments, request.activation_arguments)
    return _Gradients(dx, dslots, dprojections, darguments)


def _as_operands(
    routed: _Gradients, shared: _Gradients | None, masters: Operands, options: Options
) -> Operands:
    absent: Any = None
    dtokens = Tokens(routed.x, absent, routed.slot_weights)
    dexperts = _as_experts(routed, masters.experts, masters.layer, options)
    darguments, dshared = routed.activation_arguments, None
    if shared is not None and masters.shared is not None:
        dx = jax.tree.map(jnp.add, routed.x, shared.x)
        dtokens = dtokens._replace(x=dx, shared_weights=shared.slot_weights)
        darguments = jax.tree.map(jnp.add, darguments, shared.activation_arguments)
        dshared = _as_experts(shared, masters.shared, masters.layer, options)
    dlora = LoRA(**{name: weights.adapter for name, weights in routed.projections.items()})
    dtokens = collectives.sum_at_home(dtokens, options)
    dtokens = dtokens._replace(
        x=jax.tree.map(lambda dx: dx.astype(masters.tokens.x.dtype), dtokens.x)
    )
    return Operands(dtokens, dexperts, dshared, absent, dlora, darguments)


def _as_experts(found: _Gradients, masters: Experts, layer: jax.Array, options: Options) -> Experts:
    fields = {name: weights.matrix for name, weights in found.projections.items()}
    if masters.layout != options.arithmetic.layout:
        fields = jax.tree.map(jnp.matrix_transpose, fields)
    fields |= {f"{name}_bias": weights.bias for name, weights in found.projections.items()}

    def in_stack(gradient: jax.Array) -> jax.Array:
        shape = (masters.up.shape[0], *gradient.shape)
        return jnp.zeros_like(gradient, shape=shape).at[layer].set(gradient)

    fields = jax.tree.map(in_stack, fields) if is_stacked(masters) else fields
    return dataclasses.replace(Experts(None, None, None), **fields)
