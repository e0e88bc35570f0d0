"""Reverse-mode gradients of the layer, straight through its quantisation.

The backward pass recomputes each tile from the layer's inputs, so the forward pass saves nothing.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_megamoe.moe import collectives, grouped
from jax_megamoe.moe.experts import MATRICES, Experts, fields_of
from jax_megamoe.moe.formats import Format, converted, rounded
from jax_megamoe.moe.operands import Operands, Options, Tokens
from jax_megamoe.moe.primitive import run_moe
from jax_megamoe.quant import QArray


class _Gradients(NamedTuple):
    x: jax.Array
    weights: jax.Array
    experts: Experts  # `None` for each field that is absent or a `QArray`


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def differentiable_moe(operands: Operands, options: Options) -> jax.Array:
    """`run_moe`, for operands that all vary over the same mesh axes."""
    return run_moe(as_computed(operands, options.format), options)


def as_computed(operands: Operands, format: Format) -> Operands:
    shared = operands.shared and converted(operands.shared, format)
    return operands._replace(experts=converted(operands.experts, format), shared=shared)


def _forward(operands: Operands, options: Options) -> tuple[jax.Array, Operands]:
    return differentiable_moe(operands, options), operands


def _backward(options: Options, masters: Operands, dy: jax.Array) -> tuple[Operands]:
    computed = collectives.seen_by_this_rank(as_computed(masters, options.format), options)
    tokens, experts, shared, layer = computed
    dy = collectives.gather(dy, options).astype(jnp.float32)
    pull_back = functools.partial(_pull_back, dy, layer, options)

    dx, dweights, dexperts = pull_back(tokens, experts, masters.experts)
    dshared = None
    if shared is not None and masters.shared is not None:
        through_shared = pull_back(grouped.routed_to_all(tokens, shared), shared, masters.shared)
        dx, dshared = dx + through_shared.x, through_shared.experts

    x = masters.tokens.x
    dx_home = (
        None if isinstance(x, QArray) else collectives.sum_at_home(dx, options).astype(x.dtype)
    )
    dtokens = Tokens(dx_home, None, collectives.sum_at_home(dweights, options))  # type: ignore[arg-type]
    return (Operands(dtokens, dexperts, dshared, None),)  # type: ignore[arg-type]


differentiable_moe.defvjp(_forward, _backward)


def _pull_back(
    dy: jax.Array,
    layer: jax.Array,
    options: Options,
    tokens: Tokens,
    experts: Experts,
    masters: Experts,
) -> _Gradients:
    """Gradients through one set of experts, which are `masters` or their narrowed form."""
    x, weights = rounded(tokens.x, options.format.rows), tokens.weights.ravel()
    slots = grouped.SortedSlots(tokens.ids, experts.num_experts)
    apply = functools.partial(grouped.apply_expert, options=options)
    trained = {name: f for name, f in fields_of(masters).items() if not isinstance(f, QArray)}

    def run_expert(expert_idx: jax.Array, totals: Any) -> Any:
        index = grouped.index_of(experts, layer, expert_idx)
        expert = grouped.expert_values(experts, index)

        def run_tile(tile: grouped.Tile, totals: Any) -> Any:
            dx, dweights, dfields = totals
            # A padding row has dy = 0, so it adds nothing to any gradient, a bias's included.
            drows = grouped.take_rows(dy, tile.tokens)
            rows, pull = jax.vjp(apply, grouped.take_rows(x, tile.tokens), expert)
            dinputs, dexpert = pull(drows * grouped.take_rows(weights, tile.slots)[:, None])
            return (
                dx.at[tile.tokens].add(dinputs, mode="drop"),
                dweights.at[tile.slots].set((rows * drows).sum(axis=1), mode="drop"),
                {name: total + getattr(dexpert, name) for name, total in dfields.items()},
            )

        *dtokens, dstack = totals
        zeros = {name: jnp.zeros_like(getattr(expert, name)) for name in trained}
        *dtokens, dfields = slots.for_each_tile(expert_idx, run_tile, (*dtokens, zeros))
        if masters.layout == "in_out":
            dfields = {name: f.T if name in MATRICES else f for name, f in dfields.items()}
        return *dtokens, {name: dstack[name].at[index].set(dfields[name]) for name in trained}

    dstack = {name: jnp.zeros(field.shape, jnp.float32) for name, field in trained.items()}
    dx, dweights, dstack = slots.for_each_expert(
        run_expert, (jnp.zeros_like(x), jnp.zeros_like(weights), dstack)
    )
    dfields: dict[str, Any] = {name: dstack[name].astype(f.dtype) for name, f in trained.items()}
    dexperts = dataclasses.replace(Experts(None, None, None, layout=masters.layout), **dfields)
    return _Gradients(dx, dweights.reshape(tokens.weights.shape), dexperts)
