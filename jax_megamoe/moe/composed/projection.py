"""One of the experts' three projections, on sorted rows: its matrix, its bias and its adapter."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_megamoe.moe.slots import Slots
from jax_megamoe.ragged import primitive as ragged
from jax_megamoe.ragged.gather import take
from jax_megamoe.ragged.operands import Operands, Provider, Update
from jax_megamoe.runtime.arguments import values

_F32 = np.dtype(jnp.float32)
_LEAST_WIDTH = 8  # Of a grouped product on Hopper.


class Weights(NamedTuple):
    """The weights of a projection, or their gradients."""

    matrix: Any
    bias: Any = None
    adapter: Any = None  # (a, b)


class Rows(NamedTuple):
    """The same rows in two forms. XLA computes only those that are used."""

    rounded: Any  # As the arithmetic has them, for the matrix.
    floats: jax.Array  # For adapters and gradients.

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
        update = adapter and self._update(self.low(rows), adapter[1], self.adapter_scale, _F32)
        dtype = out_dtype if bias is None else _F32
        total = self._times_matrix(rows.rounded, self.is_out_in, update, dtype)
        return total if bias is None else (total + self.bias_of_rows()).astype(out_dtype)

    def low(self, rows: Rows) -> Any:
        """The rows after the adapter's first factor, or `None` with no adapter."""
        adapter = self.weights.adapter
        return adapter and self._times_factor(rows.floats, adapter[0], True)

    def bias_of_rows(self) -> jax.Array:
        bias = self.weights.bias
        return take(bias if self.layer is None else bias[self.layer], self.slots.expert_of_row)

    def rows_gradient(self, dout: jax.Array, out_dtype: np.dtype) -> jax.Array:
        adapter = self.weights.adapter
        update = adapter and self._update(self._dlow(dout), adapter[0].mT, 1, out_dtype)
        return self._times_matrix(dout, not self.is_out_in, update, out_dtype)

    def weights_gradient(
        self, rows: jax.Array, low: Any, dout: jax.Array, dtypes: Weights, factors: Any = None
    ) -> Weights:
        """Of each weight for which `dtypes` names a dtype. `factors` weigh the rows of `dout`."""

        def weighted(side: jax.Array) -> jax.Array:
            return (side if factors is None else factors * side.astype(_F32)).astype(self.dtype)

        dmatrix = dbias = dadapter = None
        if dtypes.matrix is not None:
            sides = (dout, weighted(rows)) if self.is_out_in else (weighted(rows), dout)
            dmatrix = self._outer(*sides, dtypes.matrix)
        if dtypes.bias is not None:
            ones = jnp.ones_like(dout, _F32, shape=(len(dout), _LEAST_WIDTH))
            dbias = self._outer(weighted(ones), dout, _F32)[:, 0]
        if jax.tree.leaves(dtypes.adapter):
            # The narrow side comes first, since a CPU transposes that one.
            a, b = self.weights.adapter
            da = self._outer(self._dlow(dout).astype(self.dtype), weighted(rows), a.dtype)
            dadapter = da, self._outer(weighted(self.adapter_scale * low), dout, b.dtype).mT
        return Weights(dmatrix, dbias, dadapter)

    def _dlow(self, dout: jax.Array) -> jax.Array:
        """Asked for twice, and computed once: XLA merges equal calls."""
        return self.adapter_scale * self._times_factor(dout, self.weights.adapter[1], False)

    def _update(self, low: jax.Array, factor: jax.Array, scale: float, main: np.dtype) -> Update:
        return Update(low.astype(self.dtype), factor.astype(self.dtype), scale, main)

    def _times_matrix(self, rows: Any, transpose: bool, update: Any, dtype: np.dtype) -> jax.Array:
        operands = Operands(rows, self.weights.matrix, self.slots.group_sizes, self.layer, update)
        return ragged.dot(operands, transpose, dtype, self.provider)

    def _times_factor(self, rows: jax.Array, factor: jax.Array, transpose: bool) -> jax.Array:
        operands = Operands(rows, factor.astype(self.dtype), self.slots.group_sizes)
        return ragged.dot(operands, transpose, _F32, self.provider.lenient())

    def _outer(self, lhs: jax.Array, rhs: jax.Array, out_dtype: np.dtype) -> jax.Array:
        return ragged.outer(Operands(lhs, rhs, self.slots.group_sizes), out_dtype, self.provider)
