"""One of the experts' three projections, on sorted rows: its matrix, its bias and its adapter."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_megamoe.moe.composed.slots import Slots, take
from jax_megamoe.quant.formats import widened
from jax_megamoe.ragged import primitive as ragged
from jax_megamoe.ragged.operands import Operands, Provider
from jax_megamoe.runtime.arguments import values

_F32 = np.dtype(jnp.float32)
_LEAST_WIDTH = 8  # Of a grouped product on Hopper.


class Weights(NamedTuple):
    """The weights of a projection, or their gradients."""

    matrix: Any
    bias: Any = None
    adapter: Any = None  # (a, b)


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

    def __call__(self, rows: Any, out_dtype: np.dtype) -> jax.Array:
        _, bias, adapter = self.weights
        if bias is None and adapter is None:
            return self._times_matrix(rows, self.is_out_in, out_dtype)
        total = self._times_matrix(rows, self.is_out_in, _F32)
        if adapter is not None:
            low = self._times_factor(values(rows, self.dtype), adapter[0], True, self.dtype)
            update = self._times_factor(low, adapter[1], True, self.dtype)
            total += self.adapter_scale * widened(update)
        return (total if bias is None else total + self.bias_of_rows()).astype(out_dtype)

    def bias_of_rows(self) -> jax.Array:
        bias = self.weights.bias
        return take(bias if self.layer is None else bias[self.layer], self.slots.expert_of_row)

    def rows_gradient(self, dout: jax.Array, out_dtype: np.dtype) -> jax.Array:
        drows = self._times_matrix(dout, not self.is_out_in, out_dtype)
        if self.weights.adapter is None:
            return drows
        low_rank = self._times_factor(self._dlow(dout), self.weights.adapter[0], False, self.dtype)
        return (widened(drows) + widened(low_rank)).astype(out_dtype)

    def weights_gradient(
        self, rows: jax.Array, dout: jax.Array, dtypes: Weights, bias_factor: Any = 1
    ) -> Weights:
        """Of each weight for which `dtypes` names a dtype. A row took `bias_factor` biases."""
        dmatrix = dbias = dadapter = None
        if dtypes.matrix is not None:
            sides = (dout, rows) if self.is_out_in else (rows, dout)
            dmatrix = self._outer(*sides, dtypes.matrix)
        if dtypes.bias is not None:
            factors = jnp.broadcast_to(
                jnp.asarray(bias_factor, self.dtype), (len(rows), _LEAST_WIDTH)
            )
            dbias = self._outer(dout, factors, _F32)[..., 0]
        if jax.tree.leaves(dtypes.adapter):
            a, b = self.weights.adapter
            low = self.adapter_scale * self._times_factor(rows, a, True, _F32)
            da = self._outer(self._dlow(dout), rows, a.dtype)
            dadapter = da, self._outer(dout, low.astype(self.dtype), b.dtype)
        return Weights(dmatrix, dbias, dadapter)

    def _dlow(self, dout: jax.Array) -> jax.Array:
        """Asked for twice, and computed once: XLA merges equal calls."""
        dlow = self._times_factor(dout, self.weights.adapter[1], False, _F32)
        return (self.adapter_scale * dlow).astype(self.dtype)

    def _times_matrix(self, rows: Any, transpose: bool, out_dtype: np.dtype) -> jax.Array:
        operands = Operands(rows, self.weights.matrix, self.slots.group_sizes, self.layer)
        return ragged.dot(operands, transpose, out_dtype, self.provider)

    def _times_factor(
        self, rows: jax.Array, factor: jax.Array, transpose: bool, out_dtype: np.dtype
    ) -> jax.Array:
        operands = Operands(rows, factor.astype(self.dtype), self.slots.group_sizes)
        return ragged.dot(operands, transpose, out_dtype, self.provider.lenient())

    def _outer(self, lhs: jax.Array, rhs: jax.Array, out_dtype: np.dtype) -> jax.Array:
        return ragged.outer(Operands(lhs, rhs, self.slots.group_sizes), out_dtype, self.provider)
