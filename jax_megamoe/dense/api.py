"""The public matmul ops."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_megamoe.dense import checks
from jax_megamoe.dense.gradient import differentiable_matmul, rounded_factors
from jax_megamoe.dense.operands import Matrix, Operands, Options, product_shape, result_shape
from jax_megamoe.quant import QArray, regrid
from jax_megamoe.runtime import arguments, axes, choice, tuning
from jax_megamoe.runtime.workspace import PeerWorkspace, check_workspace


def matmul(
    x: ArrayLike | QArray,
    w: ArrayLike | QArray,
    *,
    bias: ArrayLike | None = None,
    transpose_w: bool = False,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
    compute_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`x @ w + bias` on one device, accumulated in float32 (int32 for int8 by int8).

    Args:
        x: `[..., k]`, in float16, bfloat16 or float32, or a `QArray`.
        w: `[k, n]`, likewise. float16 beside bfloat16 is an error without `compute_dtype`.
        bias: `[n]`.
        transpose_w: Whether `w` is `[n, k]`. On Hopper, that saves two 8-bit operands a transpose.
        out_dtype: float16, bfloat16 or float32. By default x's, or bfloat16 for a `QArray`.
        implementation: "cuda", "cpu", "reference" or "interpret"; by default the fastest.
        compute_dtype: What x and a float w are rounded to inside the call, so that gradients reach
            them: float16, bfloat16, float32 or float8_e4m3fn; or int8 beside a `QArray` w. In 8
            bits, x gets scales in (1, 128) blocks and w in (128, 128) ones. A quantised w stays as
            it is, and so does a quantised x of this dtype. The result's dtype does not change.

    Returns:
        `[..., n]`.

    Example:
        >>> w = mm.quantize(jnp.ones((256, 64)), jnp.int8, (None, 1))
        >>> mm.matmul(jnp.ones((4, 256), jnp.bfloat16), w).shape
        (4, 64)
    """
    operands, options = prepare(x, w, transpose_w, out_dtype, implementation, compute_dtype)
    # On one rank, before the sum is as good as after it, and needs no second pass.
    addend = checks.term(bias, "bias", product_shape(operands, options)[-1:])
    return differentiable_matmul(operands._replace(addend=addend), options)


def matmul_all_reduce(
    x: ArrayLike | QArray,
    w: ArrayLike | QArray,
    axis_name: Any,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    transpose_w: bool = False,
    out_dtype: DTypeLike | None = None,
    wire_dtype: DTypeLike | None = None,
    workspace: PeerWorkspace | None = None,
    implementation: str | None = None,
    compute_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`psum(x @ w, axis_name) + bias + residual`, inside `shard_map`.

    Args:
        x: `[..., k]`, this rank's part of the contracted axis.
        w: `[k, n]`, or `[n, k]` with `transpose_w`.
        axis_name: The mesh axis, or tuple of them, that k is split over.
        bias: `[n]`, added once, after the sum.
        residual: `[..., n]`, added once, after the sum.
        wire_dtype: What partial results are rounded to and sent in. By default it is `out_dtype`,
            or float32 beside float16, whose range a partial result may leave.
        workspace: From `PeerWorkspace.for_matmul`. With it the kernel sends finished tiles to
            its peers while it computes the next; without it, XLA's collective follows the kernel.

    The other arguments are as for `matmul`. Returns `[..., n]`, the same on every rank.

    Example:
        >>> y = jax.shard_map(
        ...     lambda x, w: mm.matmul_all_reduce(x, w, "tp"),
        ...     mesh=mesh, in_specs=(P(None, "tp"), P("tp", None)), out_specs=P(),
        ... )(x, w)
    """
    operands, options = prepare(x, w, transpose_w, out_dtype, implementation, compute_dtype)
    options = summed_over(options, axis_name, wire_dtype, workspace)
    return differentiable_matmul(_with_terms(operands, options, bias, residual), options)


def matmul_reduce_scatter(
    x: ArrayLike | QArray,
    w: ArrayLike | QArray,
    axis_name: Any,
    *,
    scatter_axis: int = 0,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    transpose_w: bool = False,
    out_dtype: DTypeLike | None = None,
    wire_dtype: DTypeLike | None = None,
    workspace: PeerWorkspace | None = None,
    implementation: str | None = None,
    compute_dtype: DTypeLike | None = None,
) -> jax.Array:
    """As `matmul_all_reduce`, but rank r of R keeps only the r-th of R slices of `scatter_axis`.

    `residual` has the shape of that slice.

    Example:
        >>> y = jax.shard_map(
        ...     lambda x, w: mm.matmul_reduce_scatter(x, w, "tp"),
        ...     mesh=mesh, in_specs=(P(None, "tp"), P("tp", None)), out_specs=P("tp"),
        ... )(x, w)
    """
    operands, options = prepare(x, w, transpose_w, out_dtype, implementation, compute_dtype)
    options = summed_over(options, axis_name, wire_dtype, workspace)
    options = scattered(operands, options, scatter_axis)
    return differentiable_matmul(_with_terms(operands, options, bias, residual), options)


def all_gather_matmul(
    x: ArrayLike | QArray,
    w: ArrayLike | QArray,
    axis_name: Any,
    *,
    gather_axis: int = 0,
    bias: ArrayLike | None = None,
    transpose_w: bool = False,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
    compute_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`matmul` of all ranks' `x`, concatenated along `gather_axis`, inside `shard_map`.

    x is rounded to `compute_dtype` before it is sent. A `QArray` is sent quantised, and each rank's
    rows keep their own scales.

    Example:
        >>> y = jax.shard_map(
        ...     lambda x, w: mm.all_gather_matmul(x, w, "tp"),
        ...     mesh=mesh, in_specs=(P("tp"), P(None, "tp")), out_specs=P(None, "tp"),
        ... )(x, w)
    """
    names, num_ranks = _bound_axes(axis_name)
    local = checks.matrix(x, "x")
    axis = local.ndim + checks.axis_from_end(gather_axis, "gather_axis", local.ndim)
    gathered = _all_gather(local, names, axis)
    operands, options = prepare(gathered, w, transpose_w, out_dtype, implementation, compute_dtype)
    options = dataclasses.replace(options, beside=("all_gather", names, num_ranks))
    rounded = rounded_factors(operands._replace(x=local), options.compute_dtype)
    if "x" in rounded:  # Only derivatives then read the floats, so XLA does not gather those.
        rounded["x"] = _all_gather(rounded["x"], names, axis)
    addend = checks.term(bias, "bias", product_shape(operands, options)[-1:])
    return differentiable_matmul(operands._replace(addend=addend), options, rounded)


def prepare(
    x: Any,
    w: Any,
    transpose_w: bool,
    out_dtype: Any,
    implementation: str | None,
    compute_dtype: Any = None,
) -> tuple[Operands, Options]:
    """A checked call of the plain product."""
    choice.check_name(implementation)
    x, w = checks.factors(x, w, transpose_w, compute_dtype)
    # jax 0.11.2 crashes on compiling a shard_map that uses an operand split along an empty axis.
    x, w = jax.tree.map(lambda leaf: leaf if leaf.size else jnp.zeros_like(leaf), (x, w))
    natural = np.dtype(jnp.bfloat16) if isinstance(x, QArray) else x.dtype
    out = arguments.float_dtype("out_dtype", out_dtype, natural)
    settings = implementation, tuning.current(), checks.compute_dtype(compute_dtype, w)
    return Operands(x, w), Options(bool(transpose_w), out, out, *settings)


def summed_over(
    options: Options, axis_name: Any, wire_dtype: Any, workspace: PeerWorkspace | None
) -> Options:
    """`options` with an all-reduce."""
    names, num_ranks = _bound_axes(axis_name)
    if workspace is not None:
        check_workspace(workspace, "matmul", names)
    natural = arguments.for_partial_sums(options.out_dtype)
    wire = arguments.float_dtype("wire_dtype", wire_dtype, natural)
    return dataclasses.replace(
        options, wire_dtype=wire, axes=names, num_ranks=num_ranks, workspace=workspace
    )


def scattered(operands: Operands, options: Options, scatter_axis: int) -> Options:
    """`options` with its all-reduce made a reduce-scatter."""
    shape = product_shape(operands, options)
    axis = checks.axis_from_end(scatter_axis, "scatter_axis", len(shape))
    if shape[axis] % options.num_ranks:
        raise ValueError(
            f"the product has shape {shape}, and the {shape[axis]} rows of scatter_axis="
            f"{scatter_axis} do not divide by the {options.num_ranks} ranks of {options.axes}: "
            f"pad them to a multiple of {options.num_ranks}, or use matmul_all_reduce"
        )
    return dataclasses.replace(options, scatter_axis=axis)


def _with_terms(operands: Operands, options: Options, bias: Any, residual: Any) -> Operands:
    shape = result_shape(operands, options)
    return operands._replace(
        bias=checks.term(bias, "bias", shape[-1:]),
        residual=checks.term(residual, "residual", shape),
    )


def _bound_axes(axis_name: Any) -> tuple[axes.Axes, int]:
    names = axes.as_axes(axis_name)
    if not names:
        raise ValueError(f"axis_name must name a mesh axis, got {axis_name!r}; or use matmul")
    return names, axes.count_ranks(names)


def _all_gather(x: Matrix, names: axes.Axes, axis: int) -> Matrix:
    def gather(leaf: jax.Array) -> jax.Array:
        return axes.all_gather_bytes(leaf, names, axis)

    if not isinstance(x, QArray):
        return gather(x)
    x = regrid.joinable(x, axis)
    return regrid.rebuilt(x, gather, x.block)
