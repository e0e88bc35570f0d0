"""The two operators: torch_npu's keywords, translated onto the matmul ops."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_megamoe.compat import int8_wire
from jax_megamoe.compat.factors import Factors, Scale
from jax_megamoe.dense import api, checks
from jax_megamoe.dense.gradient import differentiable_matmul
from jax_megamoe.quant import QArray
from jax_megamoe.runtime.workspace import PeerWorkspace


def npu_mm_all_reduce_base(
    x1: ArrayLike,
    x2: ArrayLike,
    axis_name: Any,
    *,
    reduce_op: str = "sum",
    bias: ArrayLike | None = None,
    antiquant_scale: ArrayLike | None = None,
    antiquant_offset: ArrayLike | None = None,
    x3: ArrayLike | None = None,
    dequant_scale: ArrayLike | None = None,
    pertoken_scale: ArrayLike | None = None,
    comm_quant_scale_1: ArrayLike | None = None,
    comm_quant_scale_2: ArrayLike | None = None,
    comm_turn: int = 0,
    antiquant_group_size: int = 0,
    group_sizes: Sequence[int] | None = None,
    y_dtype: DTypeLike | None = None,
    x1_dtype: Any = None,
    x2_dtype: Any = None,
    dequant_scale_dtype: Any = None,
    pertoken_scale_dtype: Any = None,
    comm_quant_mode: int = 0,
    transpose_x2: bool = False,
    workspace: PeerWorkspace | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The sum over ranks of `x1 @ x2 + bias + x3`, with torch_npu's quantised modes.

    As on Ascend, `bias` and `x3` count once for each rank. `reduce_op`, `comm_turn` and
    `comm_quant_mode` take only their defaults.

    Args:
        x1: `(m, k)` or `(b, s, k)`.
        x2: `(k, n)`, or `(n, k)` with `transpose_x2`.
        axis_name: The mesh axis of the enclosing `shard_map`, in place of `hcom`.
        bias: `(n,)`, int32 or float.
        antiquant_scale: For a quantised `x2` beside a float `x1`: `(1,)`, `(n,)` or `(1, n)`, or
            `(ceil(k / g), n)` with groups.
        antiquant_offset: Shaped like `antiquant_scale`.
        x3: Shaped like the result.
        dequant_scale: The scales of `x2` when both operands are quantised. A 64-bit word with bit
            46 set holds a float32, as from `npu_trans_quant_param`, and any other is an integer.
        pertoken_scale: The scales of `x1`.
        comm_quant_scale_1: c1, `(n,)` or `(1, n)`. Each rank then sends its partial result P as
            int8, `q = round(P / c1)`, always by XLA's collectives.
        comm_quant_scale_2: c2, likewise. The result is `round(sum(q) * c1 / c2) * c2`. Both
            roundings saturate.
        antiquant_group_size: g, or 0 for no groups.
        group_sizes: `[128, 128, 128]` for blocks, or `[1, 1, 32]` for MX. `None` or a zero follows
            from the scales' shapes, unless a short block comes after whole ones.
        y_dtype: float16, bfloat16 or float32.
        x1_dtype: What uint8 or int8 bytes hold: "hifloat8", an FP8 dtype, or "float4_e2m1fn_x2",
            which is packed along the last axis with the low nibble first.
        x2_dtype: As `x1_dtype`.
        dequant_scale_dtype: float8_e8m0fnu, for scales that are passed as bytes.
        pertoken_scale_dtype: As `dequant_scale_dtype`.

    Example:
        >>> y = jax.shard_map(
        ...     lambda x1, x2: mm.compat.npu_mm_all_reduce_base(x1, x2, "tp"),
        ...     mesh=mesh, in_specs=(P(None, "tp"), P("tp", None)), out_specs=P(),
        ... )(x, w)
    """
    _require("reduce_op", reduce_op, "sum")
    _require("comm_turn", comm_turn, 0)
    _require("comm_quant_mode", comm_quant_mode, 0)
    factors = Factors(x1, x2, x1_dtype, x2_dtype, transpose_x2)
    m, n, shape = factors.m, factors.n, (*factors.leading, factors.n)
    columns = Scale("dequant_scale", dequant_scale, dequant_scale_dtype)
    rows = Scale("pertoken_scale", pertoken_scale, pertoken_scale_dtype)
    offset = Scale("antiquant_offset", _as_floats(antiquant_offset))
    antiquant = Scale("antiquant_scale", antiquant_scale), offset
    x, w = factors.scaled(rows, columns, group_sizes, antiquant, antiquant_group_size)
    out_dtype = factors.out_dtype(y_dtype, columns)

    addend = checks.term(_as_floats(bias), "bias", (n,))
    if addend is not None and isinstance(x, QArray) and x.block == (1, None):
        addend = _scaled_bias(addend, x, w, transpose_x2)
    if (extra := checks.term(x3, "x3", shape)) is not None:
        extra = extra.reshape(m, n)
        addend = extra if addend is None else jnp.broadcast_to(addend, (m, n)) + _as_floats(extra)

    operands, options = api.prepare(x, w, transpose_x2, out_dtype, implementation)
    operands = operands._replace(addend=addend)
    options = api.summed_over(options, axis_name, jnp.float32, workspace)
    if comm_quant_scale_1 is None and comm_quant_scale_2 is None:
        return differentiable_matmul(operands, options).reshape(shape)
    first = Scale("comm_quant_scale_1", comm_quant_scale_1).shaped((1, n), (n,))
    second = Scale("comm_quant_scale_2", comm_quant_scale_2).shaped((1, n), (n,))
    partial = differentiable_matmul(operands, options.local())
    total = int8_wire.all_reduce(partial, first, second, options.axes)
    return total.astype(out_dtype).reshape(shape)


def npu_quant_mm_reduce_scatter(
    x1: ArrayLike,
    x2: ArrayLike,
    axis_name: Any,
    *,
    world_size: int | None = None,
    reduce_op: str = "sum",
    bias: ArrayLike | None = None,
    x1_scale: ArrayLike | None = None,
    x2_scale: ArrayLike | None = None,
    quant_scale: None = None,
    block_size: int = 0,
    comm_turn: int = 0,
    group_sizes: Sequence[int] | None = None,
    amax_output: bool = False,
    y_dtype: DTypeLike | None = None,
    x1_dtype: Any = None,
    x2_dtype: Any = None,
    x1_scale_dtype: Any = None,
    x2_scale_dtype: Any = None,
    transpose_x2: bool = False,
    workspace: PeerWorkspace | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, None]:
    """The sum over R ranks of `x1 @ x2 + bias`, of which rank r keeps the r-th run of m / R rows.

    As on Ascend, `bias` counts once for each rank. `reduce_op`, `quant_scale`, `block_size`,
    `comm_turn` and `amax_output` take only their defaults. `group_sizes` and the dtypes are as in
    `npu_mm_all_reduce_base`.

    Args:
        x1: `(m, k)`.
        x2: `(k, n)`, or `(n, k)` with `transpose_x2`.
        axis_name: The mesh axis of the enclosing `shard_map`, in place of `hcom`.
        world_size: If given, it must be the size of that axis.
        bias: `(n,)`, added after scaling.
        x1_scale: The scales of a quantised `x1`.
        x2_scale: The scales of a quantised `x2`.

    Returns:
        The `(m / R, n)` result, and None in place of torch_npu's placeholder for amax.

    Example:
        >>> y = jax.shard_map(
        ...     lambda x1, x2: mm.compat.npu_quant_mm_reduce_scatter(x1, x2, "tp")[0],
        ...     mesh=mesh, in_specs=(P(None, "tp"), P("tp", None)), out_specs=P("tp"),
        ... )(x, w)
    """
    _require("reduce_op", reduce_op, "sum")
    _require("quant_scale", quant_scale, None)
    _require("block_size", block_size, 0)
    _require("comm_turn", comm_turn, 0)
    _require("amax_output", amax_output, False)
    factors = Factors(x1, x2, x1_dtype, x2_dtype, transpose_x2)
    if len(factors.leading) != 1:
        raise ValueError(f"x1 must be (m, k); got {jnp.shape(x1)}")
    columns = Scale("x2_scale", x2_scale, x2_scale_dtype)
    x, w = factors.scaled(Scale("x1_scale", x1_scale, x1_scale_dtype), columns, group_sizes)
    out_dtype = factors.out_dtype(y_dtype, columns)

    operands, options = api.prepare(x, w, transpose_x2, out_dtype, implementation)
    options = api.summed_over(options, axis_name, jnp.float32, workspace)
    options = api.scattered(operands, options, 0)
    if world_size is not None:
        _require("world_size", world_size, options.num_ranks)
    addend = checks.term(_as_floats(bias), "bias", (factors.n,))
    return differentiable_matmul(operands._replace(addend=addend), options), None


def _scaled_bias(bias: jax.Array, x: QArray, w: Any, transpose_w: bool) -> jax.Array:
    """Scales that do not change along k lie outside the sum, and so multiply the bias too."""
    scaled = bias[None] * (_as_floats(x.scale) * _as_floats(w.scale.T if transpose_w else w.scale))
    return scaled[0] if len(scaled) == 1 else scaled


def _as_floats(array: Any) -> Any:
    return None if array is None else jnp.asarray(array, jnp.float32)


def _require(name: str, value: Any, only: Any) -> None:
    if not isinstance(value, str | int | None) or value != only:
        raise ValueError(f"{name} must be {only!r}; got {value!r}")
