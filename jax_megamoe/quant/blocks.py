"""The geometry of scale blocks: how a grid of scales lies over an array."""

import operator
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Block: TypeAlias = tuple[int | None, ...]
Shape: TypeAlias = tuple[int, ...]
_T = TypeVar("_T")
_FUSED_RUN = 32  # To reduce a longer one, XLA:CPU first writes the whole operand to memory.


def canonical_block(block: Sequence[int | None], ndim: int) -> Block:
    """A caller's `block` as a tuple, checked against the rank of its array."""
    try:
        extents = tuple(None if extent is None else operator.index(extent) for extent in block)
    except TypeError:
        raise TypeError(
            f"block must be a tuple of ints or None, such as (1, 128) or (None, 1); got {block!r}"
        ) from None
    if any(extent is not None and extent < 1 for extent in extents):
        raise ValueError(f"block extents must be positive, or None for a whole axis; got {extents}")
    # Spare leading 1s are what `vmap` leaves of a per-token block.
    if any(extent != 1 for extent in extents[: max(len(extents) - ndim, 0)]):
        raise ValueError(f"block {extents} has more axes than the array, which has {ndim}")
    return extents


def align(trailing: tuple[_T, ...], ndim: int, fill: _T) -> tuple[_T, ...]:
    """Entries given for the trailing axes, as one for each of `ndim` axes."""
    return ((fill,) * ndim + trailing)[len(trailing) :]


def grid_shape(shape: Shape, block: Block) -> Shape:
    """The number of blocks along each axis, counting a short one at the edge."""
    extents = align(block, len(shape), 1)
    return tuple(1 if b is None else -(-n // b) for n, b in zip(shape, extents, strict=True))


def broadcasts(shape: Shape, full: Shape) -> bool:
    """Whether `shape` is `full`, but for axes of length 1."""
    return len(shape) == len(full) and all(n in (1, m) for n, m in zip(shape, full, strict=True))


def remainders(shape: Shape, block: Block) -> Shape:
    """`length % extent` along each axis that `block` lists."""
    lengths = align(shape, len(block), 0)
    return tuple(0 if b is None else n % b for n, b in zip(lengths, block, strict=True))


class Tiling:
    """Views of an array and its scales in which the scales simply broadcast.

    An axis with several blocks of several elements becomes two, `(count, extent)`. The other
    axes stay whole, so they keep whatever sharding they have.
    """

    def __init__(self, shape: Shape, block: Block) -> None:
        self._shape = shape
        self._grid = grid_shape(shape, block)
        extents = enumerate(align(block, len(shape), 1))
        self._extents = {axis: b for axis, b in extents if b is not None and 1 < b < shape[axis]}

    def _view_axis(self, axis: int) -> int:
        """Where the elements of one block along `axis` lie in the view."""
        return axis + sum(split <= axis for split in self._extents)

    def _inner_axes(self) -> list[int]:
        return [self._view_axis(axis) for axis in self._extents]

    def split(self, x: jax.Array) -> jax.Array:
        """The view of the array, its edge blocks filled with zeros."""
        padding = [(0, -n % self._extents.get(axis, 1)) for axis, n in enumerate(self._shape)]
        if any(after for _, after in padding):
            x = jnp.pad(x, padding)
        # An axis at a time, since JAX follows explicit shardings through no other reshape.
        for axis, extent in reversed(self._extents.items()):
            x = x.reshape(*x.shape[:axis], self._grid[axis], extent, *x.shape[axis + 1 :])
        return x

    def merge(self, x: jax.Array) -> jax.Array:
        """The inverse of `split`."""
        for axis in self._extents:
            x = lax.collapse(x, axis, axis + 2)
        return x if x.shape == self._shape else lax.slice(x, (0,) * x.ndim, self._shape)

    def spread(self, grid: jax.Array) -> jax.Array:
        """One value per block, shaped to broadcast against the view."""
        return jnp.expand_dims(grid, self._inner_axes())

    def amax(self, view: jax.Array) -> jax.Array:
        """The largest magnitude in each block of a float32 view, NaN if the block holds one."""
        # As integers, because XLA:CPU's float maximum drops NaN from long rows.
        bits = lax.bitcast_convert_type(view, jnp.int32) & 0x7FFFFFFF
        axes = [self._view_axis(a) for a, n in enumerate(self._shape) if self._grid[a] != n]
        if bits.ndim - 1 in self._inner_axes() and bits.shape[-1] % _FUSED_RUN == 0:
            bits = bits.reshape(*bits.shape[:-1], bits.shape[-1] // _FUSED_RUN, _FUSED_RUN).max(-1)
        largest = bits.max(axes, keepdims=True, initial=0).squeeze(self._inner_axes())
        return lax.bitcast_convert_type(largest, jnp.float32)


def repeat(grid: jax.Array, axis: int, times: int, length: int) -> jax.Array:
    """Each entry of `grid` along `axis` `times` over, cut to `length`; one entry broadcasts."""
    if grid.shape[axis] == 1:
        return jnp.broadcast_to(grid, (*grid.shape[:axis], length, *grid.shape[axis + 1 :]))
    return lax.slice_in_dim(jnp.repeat(grid, times, axis), 0, length, axis=axis)
