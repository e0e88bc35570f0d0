"""The row-parallel linear layer: each rank holds some input features, and the results add up."""

from collections.abc import Callable
from dataclasses import field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P
from jax.typing import DTypeLike

from jax_megamoe.dense.api import matmul, matmul_all_reduce, matmul_reduce_scatter
from jax_megamoe.layers.base import LayerConfig, check_input, frozen
from jax_megamoe.layers.mesh import run_on_ranks, token_axes, varying_where_reduced
from jax_megamoe.layers.state import Arrays, Weight, fetch
from jax_megamoe.quant.formats import family_of, format_named
from jax_megamoe.runtime.rows import NARROW, ROW_BLOCK, default_rows


@frozen
class LinearConfig(LayerConfig):
    """Everything about a row-parallel layer but its arrays."""

    in_features: int = field(kw_only=False)
    out_features: int = field(kw_only=False)
    use_bias: bool = True  # It is added once, after the sum over ranks.
    scatter_axis: int | None = None  # Reduce-scatter along this token axis. None is an all-reduce.
    wire_dtype: DTypeLike | None = None  # Of the partial results between ranks, as in the ops.
    preferred_element_type: DTypeLike | None = None  # Of the result, if that is not `dtype`.
    promote_dtype: Callable | None = None  # As in flax's linear layers. None casts to `dtype`.
    precision: Any = None  # Taken as in flax's linear layers. The product always has the highest.

    def check(self) -> None:
        super().check()
        self.check_sizes("in_features", "out_features")
        self.check_kernels()
        # Input features that share a scale must stay on one rank.
        of_kernel = format_named(self.format).block[-1] if self.format else None
        of_input = ROW_BLOCK[-1] if self.rows in NARROW else None
        self.check_split("in_features", "axis_name", of_kernel, of_input)

    @property
    def rows(self) -> np.dtype | None:
        """What the input is rounded to, or None if it stays in `dtype`."""
        if self.compute_dtype is not None:
            return np.dtype(self.compute_dtype)
        return default_rows(family_of(format_named(self.format))) if self.format else None

    def weights(self) -> list[Weight]:
        weight = partial(Weight, dtype=self.param_dtype, annotated=True)
        shape = self.in_features, self.out_features
        kernel = weight("kernel", shape, init=self.kernel_init, split=(self.split,))
        bias = [weight("bias", shape[1:], init=self.bias_init)] if self.use_bias else []
        return [kernel.quantized(self.format_of("kernel")), *bias]


def apply_linear(
    config: LinearConfig, arrays: Arrays, x: Array, residual: Array | None = None
) -> Array:
    """`x @ kernel + bias + residual` for `x` of shape `[..., in_features]`, summed over ranks."""
    config.check_state(arrays)
    if config.mesh is None and config.axes:
        check_input(x, "in_features / ranks", config.in_features // config.num_ranks(config.axes))
    else:
        check_input(x, "in_features", config.in_features)
    if (axis := config.scatter_axis) is not None and not (
        -x.ndim <= axis < x.ndim and axis % x.ndim != x.ndim - 1
    ):
        raise ValueError(f"scatter_axis={axis} must be an axis of x {x.shape} but its last")
    shape, is_whole = (*x.shape[:-1], config.out_features), config.mesh or not config.axes
    if is_whole and residual is not None and residual.shape != shape:
        raise ValueError(f"residual has shape {residual.shape}; it needs the result's, {shape}")

    # Outside `jit`, which would not see a `promote_dtype` change.
    promote, names = config.promote_dtype or _promote, ("kernel", "bias")
    x = jnp.asarray(x)
    dtype = config.dtype or (x.dtype if config.quantize else None)
    x, *floats = promote((x, *map(arrays.get, names)), dtype=dtype)
    arrays = arrays | {key: a for key, a in zip(names, floats, strict=True) if key in arrays}
    return replace(config, promote_dtype=None).compiled(_on_mesh, arrays, x, residual)


def _on_mesh(config: LinearConfig, arrays: Arrays, x: Array, residual: Array | None) -> Array:
    scatter_axis = None if config.scatter_axis is None else config.scatter_axis % x.ndim
    if (mesh := config.mesh) is None:
        return _on_rank(config, scatter_axis, arrays, x, residual)

    by_token = token_axes(x, mesh, tuple(a for a in mesh.axis_names if a not in config.axes))
    x_spec, data_axes = P(*by_token, config.split), sum(by_token, ())
    if scatter_axis is not None:
        scattered = by_token[scatter_axis] + config.axes
        if x.shape[scatter_axis] % config.num_ranks(scattered):
            scatter_axis = None  # JAX has no uneven shards, so every rank gets all the tokens
        else:
            by_token[scatter_axis] = scattered
    on_rank, y_spec = partial(_on_rank, config, scatter_axis), P(*by_token, None)
    specs = config.specs(), x_spec, y_spec
    return run_on_ranks(on_rank, mesh, (arrays, x, residual), specs, y_spec, data_axes)


def _on_rank(
    config: LinearConfig, scatter_axis: int | None, arrays: Arrays, x: Array, residual: Array | None
) -> Array:
    arrays = varying_where_reduced(arrays)
    kernel = fetch(arrays, "kernel")
    options: dict[str, Any] = dict(
        bias=arrays.get("bias"),
        transpose_w=bool(config.quantize),
        out_dtype=config.preferred_element_type or x.dtype,
        compute_dtype=config.rows,
        implementation=config.implementation,
    )
    if not config.axes:
        y = matmul(x, kernel, **options)
        return y if residual is None else (y + residual).astype(y.dtype)
    options |= dict(residual=residual, wire_dtype=config.wire_dtype, workspace=config.workspace)
    if scatter_axis is None:
        return matmul_all_reduce(x, kernel, config.split, **options)
    return matmul_reduce_scatter(x, kernel, config.split, scatter_axis=scatter_axis, **options)


def _promote(arrays: tuple, dtype: DTypeLike | None) -> tuple:
    dtype = dtype or jnp.result_type(*jax.tree.leaves(arrays))
    return jax.tree.map(lambda array: array.astype(dtype), arrays)
