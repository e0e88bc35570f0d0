"""`QArray`: low-precision elements with the scales that give them their values."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_megamoe.quant import blocks, formats
from jax_megamoe.quant.blocks import Block, Shape
from jax_megamoe.quant.constant import constant

_STATIC = ("block", "qtype", "_remainders")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class QArray:
    """A quantised array, whose value is `(qvalue - zero_point) * scale`. A pytree.

    It is a constant. Making one from arrays that are being differentiated is an error.

    Args:
        qvalue: The elements: float8_e4m3fn, float8_e5m2, float4_e2m1fn, int8, int4, or bytes
            labelled by `qtype`.
        scale: One float for each block, with the rank of `qvalue`. An axis of length 1
            broadcasts.
        zero_point: Optional, laid out like `scale`.
        block: The extent of one scale along the trailing axes, `None` for a whole axis; axes
            not listed have extent 1. Needed unless each axis of `scale` is 1 or full length.
        qtype: The format of the elements, where their dtype does not say: "hifloat8", or an
            FP8 type for uint8 or int8 bytes.

    Example:
        >>> w = QArray(jnp.ones((256, 192), jnp.int8), jnp.ones((2, 2)), block=(128, 128))
        >>> w.shape, w.block_shape
        ((256, 192), (128, 128))
    """

    _LEAVES: ClassVar = ("qvalue", "scale", "zero_point")

    qvalue: jax.Array
    scale: jax.Array
    zero_point: jax.Array | None
    block: Block
    qtype: formats.QType
    # `length % block` as it was at construction. A shard where it differs has a block cut in two.
    _remainders: Shape = dataclasses.field(repr=False, init=False)

    def __init__(
        self,
        qvalue: Any,
        scale: Any,
        zero_point: Any = None,
        *,
        block: Sequence[int | None] | None = None,
        qtype: Any = None,
    ) -> None:
        for name, leaf in zip(self._LEAVES, (qvalue, scale, zero_point), strict=True):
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
        self._fill(constant((qvalue, scale, zero_point)), (block, qtype, remainders))
        _require_grids(self, "")

    def _fill(self, leaves: Sequence[Any], static: Sequence[Any]) -> None:
        for name, value in zip(self._LEAVES + _STATIC, (*leaves, *static), strict=True):
            object.__setattr__(self, name, value)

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
    def scale_shape(self) -> Shape:
        return self.scale.shape

    @property
    def block_shape(self) -> Shape:
        """The extent of one scale along every axis; the whole axis where the scale broadcasts."""
        extents = blocks.align(self.block, self.ndim, 1)
        grid = blocks.grid_shape(self.shape, self.block)
        return tuple(
            extent if extent is not None and count == scales else max(length, 1)
            for length, extent, count, scales in zip(
                self.shape, extents, grid, self.scale_shape, strict=True
            )
        )

    def in_blocks(self, block: Block) -> "QArray":
        """These leaves, checked anew, as an array with that `block`."""
        return QArray(self.qvalue, self.scale, self.zero_point, block=block, qtype=self.qtype)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in self._LEAVES]
        return leaves, (self.block, self.qtype, self._remainders)

    @classmethod
    def tree_unflatten(cls, static: Sequence[Any], leaves: Sequence[Any]) -> "QArray":
        # Unchecked: JAX passes specs, shardings and placeholders through here as well as shards.
        q = object.__new__(cls)
        q._fill(leaves, static)
        return q


def is_quantized(x: Any) -> bool:
    """Whether `x` is a `QArray`, ours or qwix's."""
    return isinstance(x, QArray) or all(hasattr(x, name) for name in QArray._LEAVES)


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
    zero_points = None if q.zero_point is None else q.zero_point.shape
    for name, shape in (("scale", q.scale_shape), ("zero_point", zero_points)):
        if shape is None or blocks.broadcasts(shape, expected):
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


def _labelled(qvalue: Any, qtype: Any) -> tuple[Any, formats.QType]:
    """The elements in the dtype that their format is stored in, and that format."""
    if qtype is None:
        if qvalue.dtype == np.uint8:
            raise TypeError('a uint8 qvalue needs a qtype to say what it holds, such as "hifloat8"')
        return qvalue, formats.canonical_qtype(qvalue.dtype, "the dtype of qvalue")
    qtype = formats.canonical_qtype(qtype)
    storage = formats.storage_dtype(qtype)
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
