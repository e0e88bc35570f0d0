"""The named forms in which quantised experts are stored."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_megamoe.quant import QArray, quantize
from jax_megamoe.quant.fitted import quantize_fitted
from jax_megamoe.quant.formats import E8M0
from jax_megamoe.runtime.rows import FP8, FP8_BLOCK, INT8
from jax_megamoe.runtime.weights import MIN_GROUP


@dataclasses.dataclass(frozen=True)
class Storage:
    """How a matrix `[out, in]` is quantised.

    Attributes:
        qtype, block, scale_dtype: As `quantize` takes them.
        narrow_rows: The 8-bit dtypes that `compute_dtype` may name.
        default_rows: `None` is the dtype of x.
    """

    qtype: np.dtype
    block: tuple[int, int | None]
    scale_dtype: np.dtype
    narrow_rows: tuple[np.dtype, ...]
    default_rows: np.dtype | None = None

    def quantize(self, matrix: Any) -> QArray:
        if jax.dtypes.itemsize_bits(self.qtype) == 8:
            return quantize(matrix, self.qtype, self.block, scale_dtype=self.scale_dtype)
        matrix = jnp.asarray(matrix)
        if not jnp.issubdtype(matrix.dtype, jnp.floating):
            raise TypeError(f"only float matrices can be quantised, got {matrix.dtype}")
        return quantize_fitted(matrix, self.qtype, self.block[1], self.scale_dtype)

    def holds(self, q: QArray) -> bool:
        """Whether `q` is in this form. A scale may span a whole axis, or a longer integer group."""
        if q.dtype != self.qtype or q.zero_point is not None:
            return False
        if self.scale_dtype == E8M0 and q.scale.dtype != E8M0:
            return False
        (columns, group), (num_columns, depth) = q.block_shape[-2:], q.shape[-2:]
        is_integer = jnp.issubdtype(self.qtype, jnp.integer)
        in_groups = group % MIN_GROUP == 0 if is_integer else group == self.block[1]
        return (columns == self.block[0] or columns >= num_columns) and (
            in_groups or group >= depth
        )


_F32, _BF16 = np.dtype(jnp.float32), np.dtype(jnp.bfloat16)

STORAGES = {
    "fp8": Storage(FP8, FP8_BLOCK, _F32, (FP8,), default_rows=FP8),
    "mxfp4": Storage(np.dtype(jnp.float4_e2m1fn), (1, 32), E8M0, (FP8, INT8)),
    "int4": Storage(np.dtype(jnp.int4), (1, 32), _BF16, (INT8,)),
    "int8": Storage(INT8, (1, None), _F32, (INT8,)),
}


def storage_named(name: Any) -> Storage:
    if not isinstance(name, str) or name not in STORAGES:
        raise ValueError(f"format must be one of {', '.join(map(repr, STORAGES))}, got {name!r}")
    return STORAGES[name]


def storage_of(*matrices: QArray) -> str | None:
    """The name of the form that all these are in, or `None`."""
    return next((name for name, form in STORAGES.items() if all(map(form.holds, matrices))), None)
