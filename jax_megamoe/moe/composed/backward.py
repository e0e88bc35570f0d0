"""The backward pass, straight through every rounding.

It starts from the layer's inputs, and from gate and up, which it computes again where they were not
kept. It does not need down's results: the routing weight's gradient comes from the intermediate.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_megamoe.moe.activations import FUSED
from jax_megamoe.moe.callables import activate
from jax_megamoe.moe.composed.branch import Branch, branches, weights_of
from jax_megamoe.moe.composed.projection import (
    Projection,
    Weights,
    rows_gradient,
    weights_gradients,
)
from jax_megamoe.moe.exchange import choose_exchange
from jax_megamoe.moe.experts import Experts, is_stacked, matrices_of
from jax_megamoe.moe.lora import LoRA
from jax_megamoe.moe.operands import Operands, Options, Tokens, as_computed
from jax_megamoe.moe.slots import Slots
from jax_megamoe.moe.turns import Sums, Work
from jax_megamoe.quant import is_quantized
from jax_megamoe.quant.qtypes import widened
from jax_megamoe.ragged.activation import through_activation
from jax_megamoe.ragged.gather import take
from jax_megamoe.ragged.operands import Activated, Gathered, Gradients
from jax_megamoe.runtime.arguments import for_partial_sums, promoted

_F32 = np.dtype(jnp.float32)
_ABSENT: Any = None  # The gradient of an integer.


class _Request(NamedTuple):
    """The dtype of each gradient of one branch, or `None` where it is not wanted."""

    x: Any
    slot_weights: Any
    projections: dict[str, Weights]
    activation_arguments: Any


def backward(masters: Operands, wanted: Operands, dy: jax.Array, options: Options) -> Operands:
    """The gradients that `wanted` marks, for this rank's tokens and experts."""
    # Tied to dy, nothing here is computed early, or kept from the forward pass unasked.
    masters, dy = lax.optimization_barrier((masters, dy))
    work = Work(
        as_computed(masters, options.arithmetic), options, dy.astype(options.backward_dtype)
    )
    step = functools.partial(_on_one_rank, _requests(masters, wanted))
    return _as_operands(choose_exchange(masters, options).around(step, work), masters, options)


def _on_one_rank(requests: list[_Request], work: Work) -> Sums:
    """`by_token` has the gradients of `Tokens`, and `by_rank` those of each branch's weights."""
    pairs = zip(branches(work.operands, work.options, is_backward=True), requests, strict=True)
    found = [b.sum_over_chunks(functools.partial(_through_chunk, work, r)) for b, r in pairs]
    dtokens, *shared = (sums.by_token for sums in found)
    for each in shared:
        dx = jax.tree.map(jnp.add, dtokens.x, each.x)
        dtokens = dtokens._replace(x=dx, shared_weights=each.weights)
    return Sums(dtokens, [sums.by_rank for sums in found])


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


def _through_chunk(work: Work, request: _Request, branch: Branch, slots: Slots) -> Sums:
    inward, dtype, wanted = branch.projections(slots), branch.dtype, request.projections
    down = inward.pop("down")
    rows, dresults = branch.rows_of(branch.tokens.x, slots), Gathered(work.dy, slots.token_of_row)
    # The routing weight goes on the narrow side of down, so dy's rows are used as they are.
    weights = slots.rows_of_slots(branch.tokens.weights)
    activated = Activated(
        inputs=branch.kept or tuple(projection(rows, dtype) for projection in inward.values()),
        weights=weights,
        activation=work.options.activation,
        rows=work.options.arithmetic.rows,
        wants_intermediate=bool(jax.tree.leaves(wanted["down"]._replace(bias=None))),
    )
    (douts, dweights, intermediate), darguments = _through_down(work, down, activated, dresults)
    if down.weights.bias is not None:
        dweights += (take(widened(work.dy), slots.token_of_row) * down.bias_of_rows()).sum(axis=1)

    dprojections = weights_gradients(inward, rows.floats, douts, wanted)
    dprojections |= weights_gradients(
        {"down": down}, intermediate, [dresults], wanted, weights[:, None]
    )
    dx: Any = None
    if request.x is not None:
        dx = slots.sum_by_token(rows_gradient(list(inward.values()), douts, dtype))
        dx = dx.astype(for_partial_sums(promoted(request.x, dtype)))

    def if_wanted(gradient: jax.Array, wanted: Any) -> jax.Array | None:
        return None if wanted is None else jnp.where(slots.group_sizes.any(), gradient, 0)

    dslots: Any = None if request.slot_weights is None else slots.slots_of_rows(dweights)
    darguments = jax.tree.map(if_wanted, darguments, request.activation_arguments)
    return Sums(Tokens(dx, _ABSENT, dslots), (dprojections, darguments))


def _through_down(
    work: Work, down: Projection, activated: Activated, dresults: Gathered
) -> tuple[Gradients, Any]:
    """The gradients between the projections, and those of a user's activation's own arrays."""
    if type(activated.activation) in FUSED:
        return down.gradient_through(activated, dresults), None

    def function(arguments: Any, *inputs: jax.Array) -> jax.Array:
        return activate(work.options.activation, arguments, list(inputs))

    with_arrays = jax.tree_util.Partial(function, work.operands.activation_arguments)
    gradients, dfunction = through_activation(
        rows_gradient([down], [dresults], _F32),
        dataclasses.replace(activated, activation=with_arrays),
        down.slots.num_used,
    )
    return gradients, dfunction.args[0]


def _as_operands(sums: Sums, masters: Operands, options: Options) -> Operands:
    dtokens, ((routed, darguments), *others) = sums.by_token, sums.by_rank
    dx = jax.tree.map(lambda dx: dx.astype(masters.tokens.x.dtype), dtokens.x)
    dexperts, dshared = _as_experts(routed, masters.experts, masters.layer, options), None
    if masters.shared is not None:
        ((shared, more),) = others
        darguments = jax.tree.map(jnp.add, darguments, more)
        dshared = _as_experts(shared, masters.shared, masters.layer, options)
    dlora = LoRA(**{name: weights.adapter for name, weights in routed.items()})
    return Operands(dtokens._replace(x=dx), dexperts, dshared, _ABSENT, dlora, darguments)


def _as_experts(
    found: dict[str, Weights], masters: Experts, layer: jax.Array, options: Options
) -> Experts:
    fields = {name: weights.matrix for name, weights in found.items()}
    if masters.layout != options.arithmetic.layout:
        fields = jax.tree.map(jnp.matrix_transpose, fields)
    fields |= {f"{name}_bias": weights.bias for name, weights in found.items()}

    def in_stack(gradient: jax.Array) -> jax.Array:
        shape = (masters.up.shape[0], *gradient.shape)
        return jnp.zeros_like(gradient, shape=shape).at[layer].set(gradient)

    fields = jax.tree.map(in_stack, fields) if is_stacked(masters) else fields
    return dataclasses.replace(Experts(None, None, None), **fields)
