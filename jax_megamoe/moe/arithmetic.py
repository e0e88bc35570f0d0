"""`Arithmetic`: what a call of the layer multiplies by what, and where it rounds."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_megamoe.moe.experts import Experts, matrices_of
from jax_megamoe.quant.formats import family_of
from jax_megamoe.quant.qtypes import E4M3, QType
from jax_megamoe.runtime.arguments import FLOATS, promoted
from jax_megamoe.runtime.rows import as_rows, default_rows, row_dtypes


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """As `Arithmetic` in ffi/common/moe_problem.h.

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


def arithmetic_of(
    experts: Experts, x_dtype: np.dtype, compute_dtype: np.dtype | None
) -> Arithmetic:
    """For checked experts, and a `compute_dtype` among their `compute_dtypes`."""
    if experts.is_quantized:
        candidates = (compute_dtype, default_rows(_family(experts)), x_dtype)
        rows = next(dtype for dtype in candidates if dtype is not None)
        return Arithmetic(experts.up.qtype, rows, experts.layout)
    if compute_dtype == E4M3:
        return Arithmetic(E4M3, E4M3)
    stored = promoted(*(matrix.dtype for matrix in matrices_of(experts).values()))
    rows = promoted(x_dtype, stored) if compute_dtype is None else compute_dtype
    return Arithmetic(stored if rows == jnp.float32 else rows, rows, experts.layout)


def arithmetic_apart(
    shared: Experts, routed: Experts, x_dtype: np.dtype, compute_dtype: np.dtype | None
) -> Arithmetic | None:
    """The arithmetic of shared experts that need a call of their own, or `None` if they do not."""
    takes_it = compute_dtype is not None and compute_dtype in compute_dtypes(shared)
    arithmetic = arithmetic_of(shared, x_dtype, compute_dtype if takes_it else None)
    # No kernel may take these scales, and that must not send the routed experts to the reference.
    odd = shared.is_quantized and routed.is_quantized and _family(routed) and not _family(shared)
    return (
        arithmetic if odd or arithmetic != arithmetic_of(routed, x_dtype, compute_dtype) else None
    )


def compute_dtypes(experts: Experts) -> tuple[np.dtype, ...]:
    """What `compute_dtype` may be."""
    return row_dtypes(_family(experts) if experts.is_quantized else "fp8")


def is_converted(experts: Experts, arithmetic: Arithmetic) -> bool:
    """Whether these are float masters that the call has to narrow."""
    if experts.is_quantized or arithmetic.rows == jnp.float32:
        return False
    return any(matrix.dtype != arithmetic.weights for matrix in matrices_of(experts).values())


def converted(experts: Experts, arithmetic: Arithmetic) -> Experts:
    if not is_converted(experts, arithmetic):
        return experts
    if arithmetic.weights == E4M3:
        return experts.quantize("fp8")
    # The barrier keeps XLA:GPU from deleting the rounding where the reference widens it again.
    narrow = {name: w.astype(arithmetic.weights) for name, w in matrices_of(experts).items()}
    return dataclasses.replace(experts, **jax.lax.optimization_barrier(narrow))


def narrowed(x: Any, arithmetic: Arithmetic) -> Any:
    """Tokens in the fewest bytes that a kernel takes, and that give the same result."""
    return x if arithmetic.rows == jnp.float32 else as_rows(x, arithmetic.rows)


def _family(experts: Experts) -> str | None:
    return family_of(*matrices_of(experts).values()) if experts.layout == "out_in" else None
