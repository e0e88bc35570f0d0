"""One of the experts' three projections, on sorted rows: its matrix, its bias and its adapter."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_megamoe.moe.slots import Slots
from jax_megamoe.ragged import primitive as ragged
from jax_megamoe.ragged.gather import take
from jax_megamoe.ragged.operands import Activated, Gradients, Operands, Provider, Update
from jax_megamoe.runtime.arguments import values

_F32 = np.dtype(jnp.float32)
_LEAST_WIDTH = 8  # Of a grouped product on Hopper.


class Weights(NamedTuple):
    """The weights of a projection, or their gradients."""

    matrix: Any
    bias: Any = None
    adapter: Any = None  # (a, b)


class Rows(NamedTuple):
    """The same rows in two forms, which may be `Gathered`. XLA computes only what is used."""

    rounded: Any  # As the arithmetic has them, for the matrix.
    floats: Any  # For adapters and gradients.

    @staticmethod
    def of(rounded: Any, dtype: np.dtype) -> "Rows":
        return Rows(rounded, values(rounded, dtype))


@dataclasses.dataclass(frozen=True)
class Projection:
    """Rows past the last group may hold anything, in arguments and results alike.

    Attributes:
        layer: `None` unless the matrix and the bias are stacked.
        dtype: What adapters and gradients multiply in.
    """

    weights: Weights
    is_out_in: bool
    layer: jax.Array | None
    adapter_scale: float
    slots: Slots
    dtype: np.dtype
    provider: Provider

    def __call__(self, rows: Rows, out_dtype: np.dtype) -> jax.Array:
        _, bias, adapter = self.weights
        low = adapter and self._times_factor(rows.floats, adapter[0], True)
        update = adapter and self._update(low, adapter[1], self.adapter_scale)
        operands = self._operands(rows.rounded, update)
        if bias is None:
            return ragged.dot(operands, self.is_out_in, out_dtype, self.provider)
        total = ragged.dot(operands, self.is_out_in, _F32, self.provider)
        return (total + self.bias_of_rows()).astype(out_dtype)

    def bias_of_rows(self) -> jax.Array:
        bias = self.weights.bias
        return take(bias if self.layer is None else bias[self.layer], self.slots.expert_of_row)

    def gradient_through(self, activated: Activated, dout: Any) -> Gradients:
        """The rows' gradient, taken on through the activation that made them."""
        operands = self._backward(dout, _F32)._replace(activated=activated)
        return ragged.dot_through_activation(operands, not self.is_out_in, self.provider)

    def _own_gradient(self, rows: Any, dout: Any, dtypes: Weights, ones: Any) -> Weights:
        """Of the matrix and the bias."""
        dmatrix = dbias = None
        if dtypes.matrix is not None:
            dmatrix = self._outer(*(dout, rows) if self.is_out_in else (rows, dout), dtypes.matrix)
        if dtypes.bias is not None:
            like = self.slots.expert_of_row
            columns = jnp.zeros_like(like, _F32, shape=(len(like), _LEAST_WIDTH)) + ones
            dbias = self._outer(columns.astype(self.dtype), dout, _F32)[:, 0]
        return Weights(dmatrix, dbias)

    def _backward(self, dout: Any, main: np.dtype) -> Operands:
        """Of the product that gives the rows' gradient."""
        adapter = self.weights.adapter
        update = adapter and self._update(self._dlow(dout), adapter[0].mT, 1, main)
        return self._operands(dout, update)

    def _dlow(self, dout: Any) -> jax.Array:
        """Asked for twice, and computed once: XLA merges equal calls."""
        return self.adapter_scale * self._times_factor(dout, self.weights.adapter[1], False)

    def _update(self, low: Any, factor: jax.Array, scale: float, main: np.dtype = _F32) -> Update:
        return Update(low.astype(self.dtype), factor.astype(self.dtype), scale, main)

    def _operands(self, rows: Any, update: Update | None) -> Operands:
        return Operands(rows, self.weights.matrix, self.slots.group_sizes, self.layer, update)

    def _times_factor(self, rows: Any, factor: jax.Array, transpose: bool) -> jax.Array:
        operands = Operands(rows, factor.astype(self.dtype), self.slots.group_sizes)
        return ragged.dot(operands, transpose, _F32, self.provider.lenient())

    def _outer(self, lhs: Any, rhs: Any, out_dtype: np.dtype) -> jax.Array:
        return ragged.outer(Operands(lhs, rhs, self.slots.group_sizes), out_dtype, self.provider)


def weights_gradients(
    projections: dict[str, Projection],
    rows: Any,
    douts: Any,
    dtypes: dict[str, Weights],
    ones: Any = 1.0,
) -> dict[str, Weights]:
    """Of each weight for which `dtypes` names a dtype, in projections that took the same rows.

    `ones` is what multiplied the bias.
    """
    pairs = dict(zip(projections, zip(projections.values(), douts, strict=True), strict=True))
    tuned = {name: pair for name, pair in pairs.items() if jax.tree.leaves(dtypes[name].adapter)}
    dadapters = _adapter_gradients(tuned, rows) if tuned else {}
    return {
        name: p._own_gradient(rows, dout, dtypes[name], ones)._replace(adapter=dadapters.get(name))
        for name, (p, dout) in pairs.items()
    }


def _adapter_gradients(pairs: dict[str, tuple[Projection, Any]], rows: Any) -> dict[str, Any]:
    """A narrow product costs a pass over its wide side, so the first factors count as one."""
    projections, douts = zip(*pairs.values(), strict=True)
    first, adapters = projections[0], [p.weights.adapter for p in projections]
    factor = jnp.concatenate([a.astype(first.dtype) for a, _ in adapters], axis=1)
    low = (first.adapter_scale * first._times_factor(rows, factor, True)).astype(first.dtype)
    dlow = jnp.concatenate([p._dlow(dout) for p, dout in pairs.values()], axis=1)
    # The narrow side comes first, since a CPU pads the other to a whole panel.
    da = first._outer(dlow.astype(first.dtype), rows, _F32)
    found, start = {}, 0
    for name, (a, b), dout in zip(pairs, adapters, douts, strict=True):
        own = np.s_[:, start : start + a.shape[1]]
        found[name] = da[own].astype(a.dtype), first._outer(low[own], dout, b.dtype).mT
        start += a.shape[1]
    return found


def rows_gradient(projections: list[Projection], douts: Any, dtype: np.dtype) -> jax.Array:
    """Of the rows that one projection took, or that two shared. It is one product."""
    first, *others = (p._backward(dout, dtype) for p, dout in zip(projections, douts, strict=True))
    if updates := [each.update for each in (first, *others) if each.update]:
        first = first._replace(update=jax.tree.map(lambda *all: jnp.concatenate(all, -1), *updates))
    operands = first._replace(second=others[0][:2] if others else None)
    return ragged.dot(operands, not projections[0].is_out_in, dtype, projections[0].provider)
