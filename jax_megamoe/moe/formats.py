"""`Format`: what a call of the layer multiplies by what, and where it rounds."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_megamoe.moe.experts import Experts, matrices_of
from jax_megamoe.moe.storage import STORAGES, storage_of
from jax_megamoe.quant.formats import QType
from jax_megamoe.runtime.arguments import FLOATS, promoted
from jax_megamoe.runtime.rows import FP8, INT8, as_rows


@dataclasses.dataclass(frozen=True)
class Format:
    """As `MoeFormat` in ffi/common/moe_problem.h.

    Attributes:
        weights: The type of the weights' codes. Their scales say how far each reaches.
        rows: What tokens and intermediates are rounded to.
        layout: As in `Experts`.
    """

    weights: QType
    rows: np.dtype
    layout: str = "out_in"

    @property
    def results(self) -> np.dtype:
        """What an expert's result for one token is rounded to."""
        return self.rows if self.rows in FLOATS else np.dtype(jnp.bfloat16)


def format_of(experts: Experts, x_dtype: np.dtype, compute_dtype: np.dtype | None) -> Format:
    """For checked experts, and a `compute_dtype` among their `row_dtypes`."""
    if experts.is_quantized:
        storage = _storage(experts)
        candidates = (compute_dtype, STORAGES[storage].default_rows if storage else None, x_dtype)
        rows = next(dtype for dtype in candidates if dtype is not None)
        return Format(experts.up.qtype, rows, experts.layout)
    if compute_dtype == FP8:
        return Format(FP8, FP8)
    stored = promoted(*(matrix.dtype for matrix in matrices_of(experts).values()))
    rows = promoted(x_dtype, stored) if compute_dtype is None else compute_dtype
    return Format(stored if rows == jnp.float32 else rows, rows, experts.layout)


def format_apart(
    shared: Experts, routed: Experts, x_dtype: np.dtype, compute_dtype: np.dtype | None
) -> Format | None:
    """The format of shared experts that need a call of their own, or `None` if they do not."""
    takes_it = compute_dtype is not None and compute_dtype in row_dtypes(shared)
    format = format_of(shared, x_dtype, compute_dtype if takes_it else None)
    # No kernel may take these scales, and that must not send the routed experts to the reference.
    odd = shared.is_quantized and routed.is_quantized and _storage(routed) and not _storage(shared)
    return format if odd or format != format_of(routed, x_dtype, compute_dtype) else None


def row_dtypes(experts: Experts) -> tuple[np.dtype, ...]:
    """What `compute_dtype` may be."""
    storage = _storage(experts) if experts.is_quantized else "fp8"
    return FLOATS + (STORAGES[storage].narrow_rows if storage else ())


def is_converted(experts: Experts, format: Format) -> bool:
    """Whether these are float masters that the call has to narrow."""
    if experts.is_quantized or format.rows == jnp.float32:
        return False
    return any(matrix.dtype != format.weights for matrix in matrices_of(experts).values())


def converted(experts: Experts, format: Format) -> Experts:
    if not is_converted(experts, format):
        return experts
    if format.weights == FP8:
        return experts.quantize("fp8")
    # The barrier keeps XLA:GPU from deleting the rounding where the reference widens it again.
    narrow = {name: w.astype(format.weights) for name, w in matrices_of(experts).items()}
    return dataclasses.replace(experts, **jax.lax.optimization_barrier(narrow))


def narrowed(x: Any, format: Format) -> Any:
    """Tokens in the fewest bytes that a kernel takes, and that give the same result."""
    return x if format.rows in (INT8, jnp.float32) else as_rows(x, format.rows)


def _storage(experts: Experts) -> str | None:
    return storage_of(*matrices_of(experts).values()) if experts.layout == "out_in" else None
