"""The formats that a layer can keep a matrix in, and their names. docs/layers.md fixes both."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_megamoe.moe.storage import FP8, STORAGES, storage_of
from jax_megamoe.quant import QArray, blocks, formats
from jax_megamoe.quant.constant import constant
from jax_megamoe.quant.nested import NestedQArray


def _dtypes(**names: Any) -> dict[str, np.dtype]:
    return {name: np.dtype(dtype) for name, dtype in names.items()}


_CODES = _dtypes(
    e4m3=FP8, e5m2=jnp.float8_e5m2, e2m1=jnp.float4_e2m1fn, int8=jnp.int8, int4=jnp.int4
)
_SCALES = _dtypes(f32=jnp.float32, bf16=jnp.bfloat16, f16=jnp.float16, e8m0=formats.E8M0, e4m3=FP8)
_EXTENT = r"(all|[1-9][0-9]*)"
_SPELLED_OUT = re.compile(rf"({'|'.join(_CODES)})_{_EXTENT}x{_EXTENT}_({'|'.join(_SCALES)})(_zp)?")


@dataclass(frozen=True)
class Encoding:
    """How a matrix `[out, in]` is held.

    Attributes:
        qtype: of the codes.
        block: the extent of one scale, None for a whole axis.
        scale_dtype: e4m3 scales come with one more, in float32, for the whole matrix.
        zero_points: each block has one, of the codes' type.
    """

    qtype: np.dtype
    block: tuple[int | None, int | None]
    scale_dtype: np.dtype
    zero_points: bool = False

    @property
    def name(self) -> str:
        if short := _key_of(NAMED, self):
            return short
        block = "x".join(str(extent or "all") for extent in self.block)
        codes, scale = _key_of(_CODES, self.qtype), _key_of(_SCALES, self.scale_dtype)
        return f"{codes}_{block}_{scale}" + "_zp" * self.zero_points

    @property
    def is_nested(self) -> bool:
        return self.scale_dtype == FP8

    @property
    def leaves(self) -> dict[str, tuple[int | None, int | None]]:
        """The arrays of an encoded matrix, in order, and the extent of an element of each."""
        leaves = {"qvalue": (1, 1), "scale": self.block}
        if self.is_nested:
            return leaves | {"outer_scale": (None, None)}
        return leaves | {"zero_point": self.block} if self.zero_points else leaves

    def assemble(self, *leaves: Any) -> QArray:
        return (NestedQArray if self.is_nested else QArray)(*leaves, block=self.block)

    def quantize(self, matrix: Any) -> QArray:
        if self.name in STORAGES:
            return STORAGES[self.name].quantize(matrix)
        return _quantize(self, matrix)

    @functools.cache  # noqa: B019, as there are only a few formats
    def storage(self) -> str | None:
        """The format of `Experts.quantize` that `mega_moe` takes this one for, if any."""
        shape = (1 << 20, 1 << 20)  # so large that no block spans it by chance
        leaves = (
            jax.ShapeDtypeStruct(blocks.grid_shape(shape, block), dtype)
            for block, dtype in zip(self.leaves.values(), self.dtypes, strict=True)
        )
        return None if self.is_nested else storage_of(self.assemble(*leaves))

    @property
    def dtypes(self) -> list[np.dtype]:
        """Of the `leaves`."""
        last = np.dtype(jnp.float32) if self.is_nested else self.qtype
        return [self.qtype, self.scale_dtype, last][: len(self.leaves)]


NAMED = {name: Encoding(s.qtype, s.block, s.scale_dtype) for name, s in STORAGES.items()} | {
    "mxfp8": Encoding(FP8, (1, 32), formats.E8M0),
    "nvfp4": Encoding(_CODES["e2m1"], (1, 16), FP8),
}


@functools.cache
def find_encoding(name: str) -> Encoding | None:
    """The format of that name, such as "nvfp4" or "int4_1x128_bf16_zp", if there is one."""
    if (parts := _SPELLED_OUT.fullmatch(name)) is None:
        return NAMED.get(name)
    codes, *extents, scale, zero_points = parts.groups()
    rows, columns = (None if extent == "all" else int(extent) for extent in extents)
    encoding = Encoding(_CODES[codes], (rows, columns), _SCALES[scale], bool(zero_points))
    return None if encoding.is_nested and zero_points else encoding


def encoding_named(name: Any) -> Encoding:
    if not isinstance(name, str) or (encoding := find_encoding(name)) is None:
        raise ValueError(
            f"format must be one of {', '.join(map(repr, NAMED))}, or spelled out as in "
            f"'e4m3_1xall_f32'; got {name!r}"
        )
    return encoding


def _key_of(table: dict[str, Any], value: Any) -> str | None:
    return next((key for key, entry in table.items() if entry == value), None)


@functools.partial(jax.jit, static_argnums=0)
def _quantize(encoding: Encoding, matrix: Array) -> QArray:
    """Each block's largest magnitude fills the codes. Zero points, if there are any, are 0."""
    tiling = blocks.Tiling(matrix.shape, encoding.block)
    view = tiling.split(formats.widened(constant(matrix)))
    amax = tiling.amax(view)
    if encoding.is_nested:
        exact = formats.scale_for(amax, encoding.qtype, _SCALES["f32"])
        outer = formats.scale_for(exact.max((-2, -1), keepdims=True), FP8, _SCALES["f32"])
        grids = [formats.encode(exact / outer, FP8), outer]
        scale = formats.widened(grids[0]) * outer
    else:
        grids = [formats.scale_for(amax, encoding.qtype, encoding.scale_dtype)]
        scale = formats.widened(grids[0])
        grids += [jnp.zeros_like(scale, encoding.qtype)] * encoding.zero_points
    quotient = view / tiling.spread(jnp.where(scale == 0, 1, scale))
    return encoding.assemble(formats.encode(tiling.merge(quotient), encoding.qtype), *grids)
