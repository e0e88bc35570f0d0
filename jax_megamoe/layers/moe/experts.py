"""What routed and shared experts have in common: their matrices, and how ranks split those."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_megamoe.layers.base import frozen
from jax_megamoe.layers.mesh import as_entry
from jax_megamoe.layers.moe.part import Part, Rank
from jax_megamoe.layers.state import Weight, fetch
from jax_megamoe.moe.activations import Activation, SwiGLU
from jax_megamoe.moe.api import mega_moe
from jax_megamoe.moe.experts import BIASES, MATRICES, Experts, is_stacked, matrices_of
from jax_megamoe.quant import dequantize, format_named, quantize_as
from jax_megamoe.quant.formats import FP8
from jax_megamoe.quant.qtypes import E4M3
from jax_megamoe.runtime.arguments import FLOATS, at_layer
from jax_megamoe.runtime.axes import Axes, all_gather, as_axes, tracked_axes, varying_axes
from jax_megamoe.runtime.bits import picked
from jax_megamoe.runtime.rows import NARROW, ROW_BLOCK


@frozen
class AnyExperts(Part):
    """Its methods take a `prefix` of the keys in the state: "" if routed, or else "shared_"."""

    activation: Activation = SwiGLU()  # As in `mega_moe`.
    gated: bool = True  # False for experts that are `down(activation(up(x)))`.
    tensor_axis: Hashable | None = None  # The mesh axis or axes that split the intermediate.
    fsdp_axis: Hashable | None = None  # Those that split floats' other side. A call gathers it.

    @property
    def splits(self) -> dict[str, Axes]:
        """Beside another way to split, `axis_name` has no default."""
        own = {name: as_axes(getattr(self, name), name) for name in ("tensor_axis", "fsdp_axis")}
        first = {"axis_name": as_axes(self.axis_name)} if any(own.values()) else super().splits
        return first | own

    @property
    def matrices(self) -> tuple[str, ...]:
        """The names of an expert's matrices."""
        return MATRICES if self.gated else MATRICES[1:]

    def check(self) -> None:
        super().check()
        if not self.gated and isinstance(self.activation, SwiGLU):
            raise ValueError("gated=False needs an activation of one argument, such as ReLU2()")

    def check_widths(self, prefix: str, width: str, features: str) -> None:
        """Of the options so named. A scale's block, of weights or 8-bit rows, lies on one rank."""
        rows = self.compute_dtype and jnp.dtype(self.compute_dtype)
        of_rows = ROW_BLOCK[-1] if rows in NARROW else None
        for name in self.matrices:
            format = self.format_of(prefix + name)
            of_matrix = sides(name, *format_named(format).block)[0] if format else None
            self.check_split(width, "tensor_axis", of_matrix, of_rows)
            if not format:
                self.check_split(features, "fsdp_axis", of_rows if rows == E4M3 else None)

    def expert_weights(self, prefix: str, shape: tuple[int, ...], biased: bool) -> list[Weight]:
        """Of experts whose `up` has that shape. Only routed ones are split by `axis_name`."""
        count, width, features = shape
        by_expert, by_width, by_features = map(as_entry, self.splits.values())
        by_expert = None if prefix else by_expert
        weight = partial(Weight, dtype=self.param_dtype, annotated=not prefix)
        weights = []
        for name in self.matrices:
            key, shape = prefix + name, (count, *sides(name, width, features))
            split = by_expert, *sides(name, by_width, None if self.format_of(key) else by_features)
            kernel = weight(key, shape, init=self.kernel_init, split=split, transposed=True)
            weights += [kernel.quantized(self.format_of(key))]
            if biased:
                by_row = by_expert, sides(name, by_width, None)[0]
                weights += [weight(f"{key}_bias", shape[:2], init=self.bias_init, split=by_row)]
        return weights

    def ready(self, experts: Any, x: Array, layer: Array | None) -> Any:
        """Float experts in the dtype that they compute in beside `x`, and whole along FSDP axes."""
        if experts is None or experts.is_quantized:
            return experts
        rows, held = jnp.dtype(self.compute_dtype or x.dtype), experts.up.dtype
        # Float32 rows take narrower weights as they are, and `mega_moe` itself makes FP8 ones.
        fits = held == rows or (rows in (jnp.float32, E4M3) and held in FLOATS)
        if not (axes := self.splits["fsdp_axis"]) and (fits or self.compute_dtype is not None):
            return experts
        if is_stacked(experts):
            experts = at_layer(experts, layer)
        if not fits and self.compute_dtype is None:  # the layer's `dtype` applies to biases too
            experts = jax.tree.map(lambda leaf: leaf.astype(rows), experts)
        same_tokens = set(tracked_axes(axes)) - varying_axes(x)

        def whole(name: str, matrix: Array) -> Array:
            gather = partial(_gather, axes, same_tokens, -2 if name == "down" else -1)
            if rows == E4M3:
                return _gathered_as_fp8(gather, matrix)
            return gather(matrix if fits else matrix.astype(rows))

        matrices = {name: whole(name, matrix) for name, matrix in matrices_of(experts).items()}
        return replace(experts, **matrices)

    def run_experts(
        self, rank: Rank, experts: Experts, tokens: tuple[Any, Any, Any], count: int, **options: Any
    ) -> Array:
        """`mega_moe` of rows, ids and weights, through `count` experts over all ranks."""
        return mega_moe(
            *tokens,
            experts,
            num_experts=count,
            layer=rank.layer if is_stacked(experts) else None,
            compute_dtype=self.compute_dtype,
            tensor_axis=self.tensor_axis,
            implementation=self.implementation,
            **options,
        )


def experts_of(arrays: Mapping[str, Array], prefix: str = "") -> Any:
    """The routed `Experts` of a block's state; with `prefix="shared_"`, the shared or None."""
    fields = [fetch(arrays, prefix + name) for name in MATRICES + BIASES]
    return None if all(field is None for field in fields) else Experts(*fields)


def sides(matrix: str, intermediate: Any, features: Any) -> tuple[Any, Any]:
    """What belongs to an expert's two widths, in a matrix's order of `(out, in)`; and back."""
    return (features, intermediate) if matrix == "down" else (intermediate, features)


def _gather(axes: Axes, same_tokens: set, axis: int, part: Array) -> Array:
    """Where ranks have tokens of their own, the gradient of this sums over them."""
    for name in reversed(axes):
        if name in same_tokens:
            part = lax.all_gather(part, name, axis=axis % part.ndim, tiled=True, to="invarying")
        else:
            part = all_gather(part, (name,), axis % part.ndim)
    return part


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gathered_as_fp8(gather: Callable[[Array], Array], part: Array) -> Array:
    """Sends codes and scales. `mega_moe` finds the same codes again, and passes the gradient."""
    q = quantize_as(part, FP8)
    return dequantize(FP8.assemble(picked(q.qvalue, gather), gather(q.scale)), part.dtype)


@_gathered_as_fp8.defjvp
def _gathered_as_fp8_jvp(gather: Callable, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _gathered_as_fp8(gather, *primals), gather(*tangents)
