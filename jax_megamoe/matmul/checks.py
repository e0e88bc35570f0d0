"""Checks the arguments of the matmul ops, once, at trace time."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_megamoe.matmul.operands import Matrix
from jax_megamoe.quant import QArray, as_qarray, is_quantized, require_whole_blocks
from jax_megamoe.runtime.axes import require_unsharded

FLOATS = (np.dtype(jnp.float16), np.dtype(jnp.bfloat16), np.dtype(jnp.float32))


def factors(x: Any, w: Any, transpose_w: bool) -> tuple[Matrix, Matrix]:
    """`x` and `w` as float arrays or `QArray`s that can be multiplied."""
    x, w = matrix(x, "x"), matrix(w, "w")
    layout = "[n, k], since transpose_w is set" if transpose_w else "[k, n]"
    if x.ndim < 1 or w.ndim != 2:
        raise ValueError(f"x must be [..., k] and w {layout}; got {x.shape} and {w.shape}")
    if x.shape[-1] != w.shape[1 if transpose_w else 0]:
        raise ValueError(
            f"x has shape {x.shape}, so k is {x.shape[-1]}, but w has shape {w.shape} and is read "
            f"as {layout}. Check transpose_w, and that both are sharded alike along k."
        )
    if {x.dtype, w.dtype} == set(FLOATS[:2]):
        raise TypeError(
            f"x is {x.dtype} and w is {w.dtype}; neither holds the other's values, so cast both "
            "to float16, bfloat16 or float32"
        )
    return x, w


def term(value: Any, name: str, *shapes: tuple[int, ...]) -> jax.Array | None:
    """An optional float array that is added to the product, and has one of `shapes`."""
    if value is None:
        return None
    array = _float_array(value, name, "")
    if array.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must have shape {expected} on each rank; got {array.shape}")
    return array


def float_dtype(dtype: Any, name: str, default: np.dtype) -> np.dtype:
    if dtype is None:
        return default
    if np.dtype(dtype) not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16 or float32; got {np.dtype(dtype)}")
    return np.dtype(dtype)


def axis_from_end(axis: Any, name: str, ndim: int) -> int:
    """An axis of an array of rank `ndim`, as a negative index."""
    try:
        index = operator.index(axis)
    except TypeError:
        raise TypeError(f"{name} must be an int; got {axis!r}") from None
    if not -ndim <= index < ndim:
        raise ValueError(f"{name} must be in [{-ndim}, {ndim}), as x has {ndim} axes; got {index}")
    return index % ndim - ndim


def matrix(value: Any, name: str) -> Matrix:
    q: QArray | None = as_qarray(value)
    if q is None:
        return _float_array(value, name, ", or a QArray that gives its elements a scale")
    require_whole_blocks(q, name)
    require_unsharded(q, name)
    return lax.stop_gradient(jax.tree.map(jnp.asarray, q))


def _float_array(value: Any, name: str, alternative: str) -> jax.Array:
    array = jnp.asarray(value) if hasattr(value, "dtype") and not is_quantized(value) else None
    if array is None or array.dtype not in FLOATS:
        got = type(value).__name__ if array is None else array.dtype
        raise TypeError(
            f"{name} must be a float16, bfloat16 or float32 array{alternative}; got {got}"
        )
    require_unsharded(array, name)
    return array
