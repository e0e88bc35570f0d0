"""Checks and conversions of array arguments, which the ops share."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_megamoe.quant import QArray, as_qarray, dequantize, is_quantized, require_whole_blocks
from jax_megamoe.quant.qtypes import widened
from jax_megamoe.runtime.axes import require_unsharded

FLOATS = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))

INT32_MAX = 2**31 - 1


def float_array(name: str, value: Any, otherwise: str = "", *, symbolic: bool = False) -> jax.Array:
    """`otherwise` is what else the op would take, and `symbolic` whether it takes such sizes."""
    _require_array(name, value, symbolic)
    value = jnp.asarray(value)
    if value.dtype not in FLOATS:
        allowed = f"bfloat16, float16 or float32 {otherwise}".strip()
        raise TypeError(f"{name} must be {allowed}, got {value.dtype}")
    require_unsharded(value, name)
    return value


def float_or_quantized(name: str, value: Any, *, symbolic: bool = False) -> Any:
    """A `QArray` comes back as a constant."""
    if (q := as_qarray(value)) is None:
        otherwise = "or a QArray that gives its elements a scale"
        return float_array(name, value, otherwise, symbolic=symbolic)
    require_whole_blocks(q, name)
    q = jax.tree.map(jnp.asarray, q)
    require_unsharded(q, name)
    return lax.stop_gradient(q)


def int32_array(name: str, value: Any, hint: str = "") -> jax.Array:
    _require_array(name, value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got {value.dtype}{hint}")
    value = saturated(value)
    require_unsharded(value, name)
    return value


def saturated(integers: Any) -> jax.Array:
    """As int32. A wider one is clipped first, in NumPy if it is there, so that none wraps."""
    info = jnp.iinfo(integers.dtype)
    if info.max > INT32_MAX:
        integers = integers.clip(*np.array([max(info.min, -INT32_MAX), INT32_MAX], info.dtype))
    return jnp.asarray(integers).astype(jnp.int32)


def as_array(value: Any) -> Any:
    """What is not a JAX array yet goes to NumPy, since JAX would keep the low half of an int64."""
    is_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    return jnp.asarray(value) if is_jax else np.asarray(value)


def index_in_stack(layer: Any, num_layers: int) -> jax.Array:
    """A traced `layer` wraps and clamps as in `dynamic_index_in_dim`."""
    if isinstance(layer, numbers.Integral) and not -num_layers <= int(layer) < num_layers:
        raise ValueError(f"layer must be below the stack's {num_layers} layers, got {layer}")
    layer = as_array(layer)
    if layer.shape != () or not jnp.issubdtype(layer.dtype, jnp.integer):
        raise TypeError(f"layer must be one integer, got {layer.dtype}{list(layer.shape)}")
    layer = saturated(layer)
    return jnp.clip(jnp.where(layer < 0, layer + num_layers, layer), 0, num_layers - 1)


def at_layer(stacks: Any, layer: Any) -> Any:
    def at(stack: jax.Array) -> jax.Array:
        # Untied from the index, XLA:CPU would widen a whole stack of narrow floats before the loop.
        stack, index = lax.optimization_barrier((stack, layer))
        return stack[index]

    return jax.tree.map(at, stacks)


def check_countable(what: str, count: int) -> None:
    if not jax.export.is_symbolic_dim(count) and count > INT32_MAX:
        raise ValueError(f"a call takes at most 2^31 - 1 {what}; got {count}: split it")


def values(array: jax.Array | QArray, dtype: Any) -> jax.Array:
    if isinstance(array, QArray):
        return dequantize(array, dtype)
    return array if array.dtype == dtype else widened(array).astype(dtype)


def promoted(*dtypes: np.dtype) -> np.dtype:
    """As JAX promotes floats, whatever its promotion mode."""
    return dtypes[0] if len(set(dtypes)) == 1 else np.dtype(jnp.float32)


def for_partial_sums(dtype: np.dtype) -> np.dtype:
    """A rank's part of a sum may be beyond float16's range, though the sum is not."""
    return np.dtype(jnp.float32) if dtype == jnp.float16 else dtype


def over_arrays(f: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Callable, dict[int, Any]]:
    """`f` as a function of only the arrays among its arguments, and those arrays."""
    leaves, tree = jax.tree.flatten((args, kwargs))

    def function(arrays: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, map(arrays.get, range(len(leaves)), leaves))
        return f(*args, **kwargs)

    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    return function, {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)}


def _require_array(name: str, value: Any, symbolic: bool = False) -> None:
    if is_quantized(value) or not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    if not symbolic and any(map(jax.export.is_symbolic_dim, value.shape)):
        raise NotImplementedError(
            f"{name} has the symbolic shape {value.shape}, but this op is configured for each "
            "shape: export it once for each size, and pad to the next"
        )


def float_dtype(name: str, dtype: Any, default: np.dtype) -> np.dtype:
    if dtype is None:
        return default
    if np.dtype(dtype) not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16 or float32; got {np.dtype(dtype)}")
    return np.dtype(dtype)
