"""What `precision` and the dtypes ask of `ragged_dot`, and whether our products can give it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_megamoe.quant import QArray
from jax_megamoe.runtime import arguments

_Preset = lax.DotAlgorithmPreset
_ROUNDS_TO = {_Preset.BF16_BF16_F32: jnp.bfloat16, _Preset.F16_F16_F32: jnp.float16}
_AT_MOST_FLOAT32 = (
    _Preset.DEFAULT,
    _Preset.F32_F32_F32,
    _Preset.TF32_TF32_F32,
    _Preset.TF32_TF32_F32_X3,
    _Preset.BF16_BF16_F32_X3,
    _Preset.BF16_BF16_F32_X6,
    _Preset.BF16_BF16_F32_X9,
)


def algorithm_of(precision: Any) -> Any:
    """The algorithm that `precision` names, or `None` if exact products in float32 meet it."""
    if precision is None:
        return None
    precision = tuple(precision) if isinstance(precision, list) else precision
    _check_precision(precision)
    if isinstance(precision, str):
        precision = _Preset.__members__.get(precision)
    is_algorithm = isinstance(precision, _Preset | lax.DotAlgorithm)
    return precision if is_algorithm and precision not in _AT_MOST_FLOAT32 else None


@functools.cache
def _check_precision(precision: Any) -> None:
    vector = jax.ShapeDtypeStruct((1,), jnp.float32)
    jax.eval_shape(functools.partial(lax.dot, precision=precision), vector, vector)


def why_left_to_jax(lhs: Any, rhs: Any, algorithm: Any, out_dtype: np.dtype | None) -> str | None:
    """What of this call only `lax.ragged_dot` has, if anything."""
    if algorithm is not None and algorithm not in _ROUNDS_TO:
        return f"precision={algorithm}"
    for name, side in ("lhs", lhs), ("rhs", rhs):
        if not isinstance(side, QArray) and side.dtype not in arguments.FLOATS:
            return f"{name} in {side.dtype}"
    if out_dtype is not None and out_dtype not in arguments.FLOATS:
        return f"preferred_element_type={out_dtype}"
    return None


def check_kinds(lhs: Any, rhs: Any, out_dtype: np.dtype | None) -> None:
    """Integers beside floats are most likely codes that have lost their scales."""
    is_float = [isinstance(x, QArray) or jnp.issubdtype(x.dtype, jnp.inexact) for x in (lhs, rhs)]
    if is_float[0] != is_float[1]:
        name, side = ("rhs", rhs) if is_float[0] else ("lhs", lhs)
        raise TypeError(
            f"{name} must be bfloat16, float16 or float32, or a QArray that gives its elements a "
            f"scale, since the other operand is not of integers; got {side.dtype}"
        )
    if is_float[0] and out_dtype is not None and not jnp.issubdtype(out_dtype, jnp.inexact):
        raise TypeError(
            f"preferred_element_type must be a float, as the operands are; got {out_dtype}"
        )


def default_result(lhs: Any, rhs: Any) -> np.dtype:
    floats = [side.dtype for side in (lhs, rhs) if not isinstance(side, QArray)]
    return arguments.promoted(*floats or [np.dtype(jnp.bfloat16)])


def rounded(operand: Any, algorithm: Any) -> Any:
    """As the algorithm takes it."""
    return operand if algorithm is None else arguments.values(operand, _ROUNDS_TO[algorithm])
