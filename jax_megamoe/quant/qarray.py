"""`QArray`: low-precision elements with the scales that give them their values."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_megamoe.quant import blocks, qtypes
from jax_megamoe.quant.blocks import Block, Shape
from jax_megamoe.quant.constant import constant

_PLAIN, _NESTED = ("qvalue", "scale", "zero_point"), ("qvalue", "block_scale", "outer_scale")
"""The leaves, without an outer scale and with one. Saved arrays lie under these names."""


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class QArray:
    """A quantised array, whose value is `(qvalue - zero_point) * scale`. A pytree.

    It is a constant. Making one from arrays that are being differentiated is an error.

    Args:
        qvalue: The elements: float8_e4m3fn, float8_e5m2, float4_e2m1fn, int8, int4, or bytes
            labelled by `qtype`.
        scale: One float for each block, with the rank of `qvalue`. An axis of length 1
            broadcasts.
        zero_point: Optional integers or floats, laid out like `scale`.
        block: The extent of one scale along the trailing axes, `None` for a whole axis; axes
            not listed have extent 1. Needed unless each axis of `scale` is 1 or full length.
        qtype: The type of the elements, where their dtype does not say: "hifloat8" or an FP8 type
            for uint8 or int8 bytes, or int4 for int8 values from -8 to 7.
        outer_scale: Multiplies the scales, as in NVFP4: float32, with length 1 along the axes of
            a matrix. The array then holds `block_scale` as it was given, and works out their
            product, `scale`, wherever that is read. It cannot be combined with `zero_point`.

    Example:
        >>> w = QArray(jnp.ones((256, 192), jnp.int8), jnp.ones((2, 2)), block=(128, 128))
        >>> w.shape, w.block_shape
        ((256, 192), (128, 128))
    """

    qvalue: jax.Array
    scale: jax.Array
    zero_point: jax.Array | None
    block: Block
    qtype: qtypes.QType
    block_scale: jax.Array = dataclasses.field(init=False)
    outer_scale: jax.Array | None = dataclasses.field(init=False)
    # `length % block` as it was at construction. A shard where it differs has a block cut in two.
    _remainders: Shape = dataclasses.field(init=False)
    _names: tuple[str, ...] = dataclasses.field(init=False)

    def __init__(
        self,
        qvalue: Any,
        scale: Any,
        zero_point: Any = None,
        *,
        block: Sequence[int | None] | None = None,
        qtype: Any = None,
        outer_scale: Any = None,
    ) -> None:
        if outer_scale is not None and zero_point is not None:
            raise ValueError("a QArray takes a zero_point or an outer_scale, and not both")
        names, last = (_PLAIN, zero_point) if outer_scale is None else (_NESTED, outer_scale)
        for name, leaf in zip(names, (qvalue, scale, last), strict=True):
            if not hasattr(leaf, "dtype") and (leaf is not None or name != "zero_point"):
                raise TypeError(
                    f"{name} must be an array; got {type(leaf).__name__}. "
                    "For a QArray of PartitionSpecs, use partition_specs."
                )
        qvalue, qtype = _labelled(qvalue, qtype)
        if not jnp.issubdtype(scale.dtype, jnp.floating):
            raise TypeError(
                f"scale must be a float array; got {scale.dtype}. "
                "For exponent bytes, pass scale.view(jnp.float8_e8m0fnu)."
            )
        block = blocks.canonical_block(() if block is None else block, qvalue.ndim)
        remainders = blocks.remainders(qvalue.shape, block)
        self._fill(constant((qvalue, scale, last)), block, qtype, remainders, names)
        _require_grids(self, "")

    def _fill(
        self, leaves: Sequence[Any], block: Block, qtype: Any, remainders: Shape, names: Any
    ) -> None:
        qvalue, block_scale, last = leaves
        fields = vars(self)
        fields.update(qvalue=qvalue, block_scale=block_scale, zero_point=None, outer_scale=None)
        fields.update({names[-1]: last}, block=block, qtype=qtype)
        fields.update(_remainders=remainders, _names=names)

    @property  # type: ignore[no-redef]
    def scale(self) -> jax.Array:
        """What the codes of each block are multiplied by."""
        if self.outer_scale is None:
            return self.block_scale
        return qtypes.widened(self.block_scale) * self.outer_scale

    @property
    def shape(self) -> Shape:
        return self.qvalue.shape

    @property
    def ndim(self) -> int:
        return self.qvalue.ndim

    @property
    def dtype(self) -> np.dtype:
        """The dtype that the elements are stored in."""
        return self.qvalue.dtype

    @property
    def block_shape(self) -> Shape:
        """The extent of one scale along every axis; the whole axis where the scale broadcasts."""
        extents = blocks.align(self.block, self.ndim, 1)
        grid = blocks.grid_shape(self.shape, self.block)
        return tuple(
            extent if extent is not None and count == scales else max(length, 1)
            for length, extent, count, scales in zip(
                self.shape, extents, grid, self.block_scale.shape, strict=True
            )
        )

    def in_blocks(self, block: Block) -> "QArray":
        """These leaves, checked anew, as an array with that `block`."""
        leaves = self.qvalue, self.block_scale, self.zero_point
        return QArray(*leaves, block=block, qtype=self.qtype, outer_scale=self.outer_scale)

    def __repr__(self) -> str:
        leaves = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._names)
        return f"QArray({leaves}, block={self.block}, qtype={self.qtype})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in self._names]
        return leaves, (self.block, self.qtype, self._remainders, self._names)

    @classmethod
    def tree_unflatten(cls, static: Sequence[Any], leaves: Sequence[Any]) -> "QArray":
        # Unchecked: JAX passes specs, shardings and placeholders through here as well as shards.
        q = object.__new__(cls)
        q._fill(leaves, *static)
        return q


def is_quantized(x: Any) -> bool:
    """Whether `x` is a `QArray`, ours or qwix's."""
    return isinstance(x, QArray) or all(hasattr(x, name) for name in _PLAIN)


def require_whole_blocks(q: QArray, name: str) -> None:
    """Raise if sharding or slicing has cut a block of `q`, or parted it from its scales."""
    found = blocks.remainders(q.shape, q.block)
    for axis in range(-min(q.ndim, len(q.block)), 0):
        if found[axis] != q._remainders[axis]:
            raise ValueError(
                f"{name}: this shard, of shape {q.shape}, cuts a scale block of {q.block}: axis "
                f"{q.ndim + axis} has length {q.shape[axis]}, which leaves {found[axis]} over, "
                f"but the array was made with {q._remainders[axis]} over. Give every rank a "
                f"multiple of {q.block[axis]}, or quantise each shard inside shard_map."
            )
    _require_grids(q, f"{name}.")


def _require_grids(q: QArray, prefix: str) -> None:
    expected = blocks.grid_shape(q.shape, q.block)
    for name in q._names[1:]:
        if (grid := getattr(q, name)) is None or blocks.broadcasts(shape := grid.shape, expected):
            continue
        if not q.block:
            raise ValueError(
                f"{prefix}{name} has shape {shape}; without `block` it needs the rank of "
                f"qvalue, {q.shape}, and each axis 1 or full length. For block scales, pass "
                "block, such as (128, 128)."
            )
        raise ValueError(
            f"{prefix}{name} has shape {shape}; a qvalue of shape {q.shape} in blocks of "
            f"{q.block} needs {expected}, or 1 along an axis that shares one value"
        )


def _labelled(qvalue: Any, qtype: Any) -> tuple[Any, qtypes.QType]:
    """The elements in the dtype that their type is stored in, and that type."""
    if qtype is None:
        if qvalue.dtype == np.uint8:
            raise TypeError('a uint8 qvalue needs a qtype to say what it holds, such as "hifloat8"')
        return qvalue, qtypes.canonical_qtype(qvalue.dtype, "the dtype of qvalue")
    qtype = qtypes.canonical_qtype(qtype)
    storage = np.dtype(np.uint8 if qtypes.is_hifloat8(qtype) else qtype)
    if qvalue.dtype == storage:
        return qvalue, qtype
    if qvalue.dtype in (np.uint8, np.int8) and jax.dtypes.itemsize_bits(storage) == 8:
        return qvalue.view(storage), qtype
    if qvalue.dtype == np.int8 and storage == jnp.int4:
        return _as_int4(qvalue), qtype
    raise TypeError(f"qtype {qtype} contradicts a qvalue of dtype {qvalue.dtype}; pass {storage}")


def _as_int4(codes: Any) -> Any:
    """From one in each int8. A traced code that is out of range cannot raise, and saturates."""
    within = codes.clip(-8, 7)
    if not isinstance(within, jax.core.Tracer) and (within != codes).any():
        raise ValueError(
            f"qtype int4 takes codes from -8 to 7, one in each int8; got {codes.min()} to "
            f"{codes.max()}. Unpack pairs of codes first, and subtract 8 from unsigned ones."
        )
    return within.astype(jnp.int4)
