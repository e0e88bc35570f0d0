"""Checks the arguments of `mega_moe`, and brings them into the form in `operands.py`."""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_megamoe.moe import formats
from jax_megamoe.moe.experts import BIASES, MATRICES, Experts, is_stacked
from jax_megamoe.moe.operands import Tokens
from jax_megamoe.moe.storage import FP8, FP8_BLOCK, STORAGES
from jax_megamoe.quant import QArray, as_qarray, layout, require_whole_blocks
from jax_megamoe.quant.blocks import grid_shape
from jax_megamoe.runtime.axes import require_unsharded

_INT32_MAX = 2**31 - 1


def checked_tokens(x: Any, topk_ids: Any, topk_weights: Any) -> Tokens:
    """The three per-token arguments, with their leading axes still apart."""
    x = _float_or_quantized("x", x)
    x = _fp8_tokens(x) if isinstance(x, QArray) else x
    ids, weights = _ids(topk_ids), _float_array("topk_weights", topk_weights)
    if x.ndim == 0:
        raise ValueError("x must be [..., hidden], got a scalar")
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        expected = ", ".join([*map(str, x.shape[:-1]), "top_k"])
        raise ValueError(f"topk_ids must be [{expected}] for x of {x.shape}, got {ids.shape}")
    if weights.shape != ids.shape:
        raise ValueError(f"topk_weights must be {ids.shape} like topk_ids, got {weights.shape}")
    return Tokens(x, ids, weights.astype(jnp.float32))


def checked_experts(name: str, experts: Any, hidden: int) -> Experts:
    if not isinstance(experts, Experts):
        raise TypeError(f"{name} must be Experts(gate, up, down), got {type(experts).__name__}")
    fields: dict[str, Any] = {
        field: _float_or_quantized(f"{name}.{field}", getattr(experts, field)) for field in MATRICES
    }
    if len({isinstance(matrix, QArray) for matrix in fields.values()}) > 1:
        raise TypeError(f"{name} mixes quantised and float matrices: call {name}.quantize()")
    for field in BIASES:
        if (bias := getattr(experts, field)) is not None:
            fields[field] = _float_array(f"{name}.{field}", bias).astype(jnp.float32)
    _check_expert_shapes(name, fields, hidden, experts.layout)
    if experts.is_quantized:
        fields |= {field: _with_own_scales(fields[field]) for field in MATRICES}
    return dataclasses.replace(experts, **fields)


def checked_layer(layer: Any, experts: Experts, shared: Experts | None) -> jax.Array:
    """An index within the stack. A traced one wraps and clamps as in `dynamic_index_in_dim`."""
    num_layers = experts.gate.shape[0] if is_stacked(experts) else None
    if shared is not None and is_stacked(shared) and shared.gate.shape[0] != num_layers:
        raise ValueError(
            f"shared is stacked over {shared.gate.shape[0]} layers and experts over "
            f"{num_layers or 'none'}: stack them alike, or pass one layer's shared experts"
        )
    if num_layers is None:
        if layer is not None:
            raise ValueError(
                f"layer needs experts stacked as [layers, E, I, H], got gate {experts.gate.shape}"
            )
        return jnp.int32(0)
    if layer is None:
        raise ValueError(f"experts are stacked over {num_layers} layers: pass layer= to choose one")
    if isinstance(layer, numbers.Integral) and not -num_layers <= int(layer) < num_layers:
        raise ValueError(f"layer must be below the stack's {num_layers} layers, got {layer}")
    layer = jnp.asarray(layer)
    if layer.shape != () or not jnp.issubdtype(layer.dtype, jnp.integer):
        raise TypeError(f"layer must be one integer, got {layer.dtype}{list(layer.shape)}")
    layer = layer.astype(jnp.int32)
    return jnp.clip(jnp.where(layer < 0, layer + num_layers, layer), 0, num_layers - 1)


def check_num_experts(num_experts: int | None, local: int, num_ranks: int, has_axis: bool) -> None:
    if num_experts is None or num_experts == local * num_ranks:
        return
    if has_axis:
        raise ValueError(
            f"num_experts is {num_experts}, but {num_ranks} ranks with {local} experts each hold "
            f"{local * num_ranks}: shard the experts' first axis over axis_name"
        )
    raise ValueError(
        f"num_experts is {num_experts}, but experts holds {local}: if they are sharded, pass "
        "axis_name"
    )


def checked_compute_dtype(compute_dtype: Any, experts: Experts) -> np.dtype | None:
    if compute_dtype is None:
        return None
    allowed = formats.row_dtypes(experts)
    for dtype in allowed:
        if compute_dtype in (dtype, dtype.name):
            return dtype
    gate = experts.gate
    held = f"{gate.qtype} in blocks of {gate.block_shape[-2:]}" if experts.is_quantized else "float"
    raise ValueError(
        f"compute_dtype must be None or one of {', '.join(map(str, allowed))} for experts that "
        f"are {held}, got {getattr(compute_dtype, '__name__', compute_dtype)}"
    )


def _check_expert_shapes(name: str, fields: dict[str, Any], hidden: int, order: str) -> None:
    shape = fields["gate"].shape
    axes, step = ("E, I, H", 1) if order == "out_in" else ("E, H, I", -1)
    if len(shape) not in (3, 4) or 0 in shape:
        raise ValueError(
            f"{name}.gate must be [{axes}] or [layers, {axes}], with no empty axis, got {shape}"
        )
    leading, (intermediate, width) = shape[:-2], shape[-2:][::step]
    if width != hidden:
        other = "in_out" if order == "out_in" else "out_in"
        hint = f': if it is transposed, pass layout="{other}"' if intermediate == hidden else ""
        raise ValueError(f"{name}.gate must be [{axes}] with x's H = {hidden}, got {shape}{hint}")
    expected = {
        "up": (intermediate, hidden)[::step],
        "down": (hidden, intermediate)[::step],
        "gate_bias": (intermediate,),
        "up_bias": (intermediate,),
        "down_bias": (hidden,),
    }
    for field, trailing in expected.items():
        if field in fields and fields[field].shape != (*leading, *trailing):
            raise ValueError(
                f"{name}.{field} must be {(*leading, *trailing)} to go with gate {shape}, got "
                f"{fields[field].shape}"
            )


def _ids(ids: Any) -> jax.Array:
    """int32 ids. Wider ones are clipped first, so that none wraps around onto an expert."""
    _require_array("topk_ids", ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"topk_ids must be integers, got {ids.dtype}; ids come before weights")
    if ids.dtype.itemsize > 4:
        ids = ids.clip(-1 if ids.dtype == np.int64 else 0, _INT32_MAX)
    ids = jnp.asarray(ids)
    require_unsharded(ids, "topk_ids")
    return ids.astype(jnp.int32)


def _float_or_quantized(name: str, value: Any) -> Any:
    """A `QArray` comes back as a constant."""
    if (q := as_qarray(value)) is None:
        return _float_array(name, value, "or a QArray")
    require_whole_blocks(q, name)
    q = jax.tree.map(jnp.asarray, q)
    require_unsharded(q, name)
    return lax.stop_gradient(q)


def _float_array(name: str, value: Any, otherwise: str = "") -> jax.Array:
    _require_array(name, value)
    value = jnp.asarray(value)
    if value.dtype not in formats.FLOATS:
        allowed = f"bfloat16, float16 or float32 {otherwise}".strip()
        raise TypeError(f"{name} must be {allowed}, got {value.dtype}")
    require_unsharded(value, name)
    return value


def _fp8_tokens(x: QArray) -> QArray:
    block = formats.ROW_BLOCKS[FP8][-x.ndim :]
    fix = f"use quantize(..., jnp.float8_e4m3fn, {block})"
    if x.dtype != FP8 or x.zero_point is not None:
        got = x.qtype if x.zero_point is None else "a zero point"
        raise TypeError(f"x must be float8_e4m3fn with no zero point, got {got}: {fix}")
    wanted = (1,) * (x.ndim - len(block)) + block
    for extent, want, length in zip(x.block_shape, wanted, x.shape, strict=True):
        if extent != want and extent < length:
            raise ValueError(f"x must be in blocks of {block}, got {x.block_shape}: {fix}")
    return _in_float32_blocks(x, block)


def _with_own_scales(q: QArray) -> QArray:
    """A stack in which no scale serves two matrices, so that one can be sliced out."""
    for axis in range(q.ndim - 2):
        q = layout.reblocked(q, axis, 1)
    q = layout.rebuilt(q, lambda leaf: leaf, layout.full_block(q)[-2:])
    return _in_float32_blocks(q, FP8_BLOCK) if STORAGES["fp8"].holds(q) else q


def _in_float32_blocks(q: QArray, block: tuple[int | None, ...]) -> QArray:
    """For a `q` in these blocks, or with one scale for a whole axis."""
    scale = jnp.broadcast_to(q.scale.astype(jnp.float32), grid_shape(q.shape, block))
    return QArray(q.qvalue, scale, block=block)


def _require_array(name: str, value: Any) -> None:
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
