"""`Format`: how a matrix is quantised. Saved state holds these names, so they cannot change."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jax_megamoe.quant.blocks import Block, align
from jax_megamoe.quant.qarray import QArray
from jax_megamoe.quant.qtypes import BF16, E2M1, E4M3, E8M0, F32, INT4, INT8, QType

_CODES = {"e4m3": E4M3, "e5m2": np.dtype(jnp.float8_e5m2), "e2m1": E2M1, "int8": INT8, "int4": INT4}
_SCALES = {"f32": F32, "bf16": BF16, "f16": np.dtype(jnp.float16), "e8m0": E8M0, "e4m3": E4M3}
_EXTENT = r"(all|[1-9][0-9]*)"
_SPELLED_OUT = re.compile(rf"({'|'.join(_CODES)})_{_EXTENT}x{_EXTENT}_({'|'.join(_SCALES)})(_zp)?")


@dataclass(frozen=True)
class Format:
    """All that there is to say of a quantised matrix `[out, in]`, but its shape and its values.

    Attributes:
        qtype: The type of the codes.
        block: The extent of one scale, `None` for a whole axis.
        scale_dtype: Scales in e4m3 come with an outer one, in float32, for the whole matrix.
        zero_points: Whether each block has one, of the codes' type.
    """

    qtype: QType
    block: Block
    scale_dtype: np.dtype
    zero_points: bool = False

    @classmethod
    def of(cls, q: QArray) -> Self:
        """A scale that broadcasts spans its whole axis, whatever `q.block` says."""
        sides = zip(align(q.block, 2, 1), align(q.block_shape, 2, 1), strict=True)
        block = tuple(given if given == in_effect else None for given, in_effect in sides)
        return cls(q.qtype, block, q.block_scale.dtype, q.zero_point is not None)

    @property
    def name(self) -> str:
        block = "x".join(str(extent or "all") for extent in self.block)
        codes = _key_of(_CODES, self.qtype) or self.qtype
        scale = _key_of(_SCALES, self.scale_dtype) or self.scale_dtype
        return _key_of(NAMED, self) or f"{codes}_{block}_{scale}" + "_zp" * self.zero_points

    @property
    def has_outer_scale(self) -> bool:
        return self.scale_dtype == E4M3

    @property
    def leaves(self) -> dict[str, Block]:
        """The arrays of such a matrix, in order, and the extent of an element of each."""
        leaves: dict[str, Block] = {"qvalue": (1, 1), "scale": self.block}
        if self.has_outer_scale:
            return leaves | {"outer_scale": (None, None)}
        return leaves | {"zero_point": self.block} if self.zero_points else leaves

    def assemble(self, *leaves: Any) -> QArray:
        named = dict(zip(self.leaves, leaves, strict=True))
        return QArray(**named, block=self.block, qtype=self.qtype)

    def covers(self, other: "Format") -> bool:
        """Whether `other` is this one, but for scales that span a whole axis or longer groups."""
        if (other.qtype, other.zero_points) != (self.qtype, False):
            return False
        if self.scale_dtype == E8M0 != other.scale_dtype:
            return False
        height, group = other.block
        if self.qtype in (INT4, INT8) and (group or 0) % INT4_GROUP == 0:
            group = None
        return height in (None, self.block[0]) and group in (None, self.block[1])


INT4_GROUP = 32
FP8 = Format(E4M3, (128, 128), F32)
NVFP4 = Format(E2M1, (1, 16), E4M3)

FAMILIES = {
    "fp8": FP8,
    "mxfp4": Format(E2M1, (1, 32), E8M0),
    "int4": Format(INT4, (1, INT4_GROUP), BF16),
    "int8": Format(INT8, (1, None), F32),
}
"""The formats that can meet 8-bit rows. Each stands for all those that it `covers`."""

NAMED = FAMILIES | {"mxfp8": Format(E4M3, (1, 32), E8M0), "nvfp4": NVFP4}


@functools.cache
def find_format(name: str) -> Format | None:
    """The format of that name, such as "nvfp4" or "int4_1x128_bf16_zp", if there is one."""
    if (parts := _SPELLED_OUT.fullmatch(name)) is None:
        return NAMED.get(name)
    codes, *extents, scale, zero_points = parts.groups()
    block = tuple(None if extent == "all" else int(extent) for extent in extents)
    format = Format(_CODES[codes], block, _SCALES[scale], bool(zero_points))
    return None if format.has_outer_scale and zero_points else format


def format_named(name: Any) -> Format:
    if not isinstance(name, str) or (format := find_format(name)) is None:
        raise ValueError(
            f"format must be one of {', '.join(map(repr, NAMED))}, or spelled out as in "
            f"'e4m3_1xall_f32'; got {name!r}"
        )
    return format


def family_of(*matrices: Format | QArray) -> str | None:
    """The name of that one of the `FAMILIES` which covers all of these."""
    formats = [each if isinstance(each, Format) else _in_effect(each) for each in matrices]
    return next((name for name, own in FAMILIES.items() if all(map(own.covers, formats))), None)


def _in_effect(q: QArray) -> Format:
    """With `None` wherever one scale happens to span the matrix."""
    sides = zip(q.block_shape[-2:], q.shape[-2:], strict=True)
    return replace(Format.of(q), block=tuple(b if b < length else None for b, length in sides))


def _key_of(table: dict[str, Any], value: Any) -> str | None:
    return next((key for key, entry in table.items() if entry == value), None)
