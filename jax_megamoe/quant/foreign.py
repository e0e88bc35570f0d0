"""Reads qwix's arrays by their attributes, so that the package does not depend on it."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_megamoe.quant.blocks import Shape, align
from jax_megamoe.quant.qarray import QArray, is_quantized

# These names say how the codes were chosen. Each code is worth what its dtype says.
_PLAIN_CODES = re.compile(r"mx(fp|int)[48](_16)?|nvfp4|int[23567]")


def as_qarray(x: Any) -> QArray | None:
    """`x` as our `QArray` if it is ours or qwix's, and None for anything else."""
    if isinstance(x, QArray):
        return x
    if not is_quantized(x):
        return None
    qvalue, tiled = _without_padding(x)
    grids = jax.tree.leaves((x.scale, x.zero_point))
    for grid in grids:
        if grid.ndim != len(tiled) or any(
            n % max(count, 1) for n, count in zip(tiled, grid.shape, strict=True)
        ):
            raise ValueError(
                f"a {type(x).__name__} without `block` needs a scale whose shape divides its "
                f"qvalue's, {tiled}; got {grid.shape}. For short edge blocks, use "
                "jax_megamoe.QArray."
            )
    counts = tuple(map(math.lcm, *(grid.shape for grid in grids)))
    scale, zero_point = jax.tree.map(lambda grid: _refined(grid, counts), (x.scale, x.zero_point))
    block = [None if c == 1 else n // c if c else 1 for n, c in zip(tiled, counts, strict=True)]
    qtype = getattr(x, "qtype", None)
    if isinstance(qtype, str) and _PLAIN_CODES.fullmatch(qtype):
        qtype = None
    return QArray(qvalue, scale, zero_point, block=block, qtype=qtype)


def _without_padding(x: Any) -> tuple[Any, Shape]:
    """The codes that count, and the shape that the scales tile evenly.

    A `PaddedQArray` keeps the shapes that it was made with, though it may since have been
    stacked, or split along an axis that has no padding.
    """
    shape = x.qvalue.shape
    padded, original = (
        align(tuple(getattr(x, name, ())), len(shape), 0)
        for name in ("padded_shape", "original_shape")
    )
    kept, tiled = list(shape), list(shape)
    for axis, length in enumerate(shape):
        if padded[axis] == original[axis]:
            continue
        if length not in (padded[axis], original[axis]):
            raise ValueError(
                f"a {type(x).__name__} of shape {x.original_shape}, padded to {x.padded_shape}, "
                f"now has shape {shape}: a padded axis cannot be split or moved"
            )
        kept[axis], tiled[axis] = original[axis], padded[axis]
    qvalue = x.qvalue if tuple(kept) == shape else lax.slice(x.qvalue, (0,) * len(shape), kept)
    return qvalue, tuple(tiled)


def _refined(grid: Any, counts: Shape) -> Any:
    """Scales and zero points may each have tiles of their own, and ours share one grid."""
    for axis, count in enumerate(counts):
        if grid.shape[axis] not in (1, count):
            grid = jnp.repeat(grid, count // grid.shape[axis], axis)
    return grid
