"""How checkpoints store a matrix, and its conversion to floats or to one of our formats."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_megamoe.checkpoints.shards import Checkpoint
from jax_megamoe.moe.storage import FP8, FP8_BLOCK, STORAGES
from jax_megamoe.quant import QArray, dequantize, quantize
from jax_megamoe.quant.formats import E8M0
from jax_megamoe.runtime.weights import SCALE_BLOCK

Block = tuple[int, int]

# What follows a projection's name in the names of its tensors.
VALUE_SUFFIXES = (".weight", "", "_blocks", ".weight_packed")
BIAS_SUFFIXES = (".bias", "_bias")
_SCALE_SUFFIXES = (
    *(".weight_scale_inv", "_scale_inv"),  # these multiply too, despite the name
    *(".scale", ".weight_scale", "_scale", "_scales"),
)

_FLOATS = (np.float64, np.float32, np.float16, jnp.bfloat16)
_EIGHT_BIT = (jnp.float8_e4m3fn, jnp.float8_e5m2)
_PACKED_FP4 = (np.uint8, np.int8)
_MX_BLOCK = (1, 32)
_COMPRESSED_FORMATS = ("float-quantized", "naive-quantized", "mxfp4-pack-quantized")


@dataclass(frozen=True)
class Matrix:
    """An `[out, in]` matrix as stored: floats, or codes with a scale per `group` columns of a row.

    A scale for every row lets gate and up be cut out of one tensor wherever its blocks end.
    """

    values: np.ndarray
    scale: np.ndarray | None = None
    group: int = 1

    def rows(self, rows: slice) -> "Matrix":
        scale = None if self.scale is None else self.scale[rows]
        return replace(self, values=self.values[rows], scale=scale)

    def as_float(self) -> np.ndarray:
        if self.scale is None:
            return self.values
        return np.asarray(_decode(self.values, self.scale, self.group))

    def as_format(self, format: str) -> tuple[Any, Any, bool]:
        """The codes, their scales, and whether FP4 values were rounded on their way to FP8."""
        storage = STORAGES[format]
        if format == "fp8" and self.values.dtype == jnp.float4_e2m1fn:
            return _widen_fp4(self.values, self.scale, self.group)
        if self.values.dtype == storage.qtype:
            scale = self._block_scale() if format == "fp8" else self._exponents()
            if scale is not None:
                return self.values, scale, False
        matrix = storage.quantize(self.as_float())
        return matrix.qvalue, matrix.scale, False

    def _exponents(self) -> np.ndarray | None:
        """The scales as e8m0, if it holds them, so that FP4 codes can be kept as they are."""
        if self.scale is None:
            return None
        exponents = self.scale.astype(E8M0)
        return exponents if np.array_equal(exponents.astype(np.float32), self.scale) else None

    def _block_scale(self) -> np.ndarray | None:
        """The scales per 128 x 128 block, if e4m3 codes can be kept as they are."""
        if self.scale is None:
            return None
        rows, columns = self.values.shape
        if self.group % SCALE_BLOCK and self.group < columns:
            return None
        first_rows = self.scale[::SCALE_BLOCK]
        if not np.array_equal(first_rows.repeat(SCALE_BLOCK, axis=0)[:rows], self.scale):
            return None
        return first_rows[:, np.arange(0, columns, SCALE_BLOCK) // self.group]


def declared_blocks(checkpoint: Checkpoint) -> list[Block]:
    """The scale blocks that config.json allows. Raises for a scheme that cannot be read."""
    sections = (checkpoint.config, checkpoint.config.get("text_config") or {})
    found = (s.get(key) for s in sections for key in ("quantization_config", "compression_config"))
    scheme: dict[str, Any] = next(filter(None, found), {})
    method = scheme.get("quant_method")
    if method == "compressed-tensors":
        _refuse_online_transforms(scheme, checkpoint.name)
        return _compressed_blocks(scheme, checkpoint.name)
    if method not in (None, "fp8", "mxfp4"):
        raise ValueError(
            f"config.json of {checkpoint.name} has quant_method {method!r}; the supported ones "
            "are fp8, mxfp4 and compressed-tensors"
        )
    rows, columns = scheme.get("weight_block_size") or FP8_BLOCK
    return [(rows, columns)]


def _refuse_online_transforms(scheme: Mapping[str, Any], source: str) -> None:
    for name, group in ((scheme.get("transform_config") or {}).get("config_groups") or {}).items():
        if any(step["location"] in ("input", "output") for step in group.get("apply", ())):
            raise ValueError(
                f"config.json of {source} has the transform {name!r}, which rotates activations at "
                "run time; only transforms that are folded into the weights are supported"
            )


def _compressed_blocks(scheme: Mapping[str, Any], source: str) -> list[Block]:
    blocks: list[Block] = []
    for name, group in (scheme.get("config_groups") or {}).items():
        if isinstance(group, list):  # a preset's name, with its targets
            group = {"weights": {"type": "float" if name.startswith(("FP8", "MXFP")) else name}}
        weights = group.get("weights") or {}
        stored_as = group.get("format") or scheme.get("format") or "float-quantized"
        if stored_as not in _COMPRESSED_FORMATS or weights.get("type", "float") != "float":
            raise ValueError(
                f"config.json of {source} has compressed-tensors weights of type "
                f"{weights.get('type')!r} in format {stored_as!r}; only FP8 and MXFP4 are supported"
            )
        if block := weights.get("block_structure"):
            rows, columns = block.split("x") if isinstance(block, str) else block
            blocks.append((int(rows), int(columns)))
        elif (weights.get("group_size") or 0) > 0:
            blocks.append((1, weights["group_size"]))
    return blocks or [FP8_BLOCK]


def find(checkpoint: Checkpoint, stem: str, suffixes: tuple[str, ...]) -> str | None:
    """The name of the first tensor that is `stem` followed by one of `suffixes`."""
    return next((stem + suffix for suffix in suffixes if stem + suffix in checkpoint), None)


def read_matrix(
    checkpoint: Checkpoint,
    stem: str,
    shape: tuple[int, ...],
    blocks: list[Block],
    *,
    expert: int | None = None,
    transposed: bool = False,
) -> Matrix:
    """One projection of one expert.

    Args:
        stem: the name that its tensors start with.
        shape: `(out, in)`, or `(E, out, in)` for a stack, from which `expert` is taken.
        blocks: from `declared_blocks`.
        transposed: floats are stored `[E, in, out]`.
    """
    name = find(checkpoint, stem, VALUE_SUFFIXES) or stem
    values = checkpoint[name]
    index = ... if expert is None else expert
    if values.dtype in _FLOATS:
        check_shape(name, values, (*shape[:-2], shape[-1], shape[-2]) if transposed else shape)
        return Matrix(values[index].T if transposed else values[index])

    if (scale_name := find(checkpoint, stem, _SCALE_SUFFIXES)) is None:
        raise ValueError(f"{name} is {values.dtype}, but {checkpoint.name} has no scale for it")
    scale = checkpoint[scale_name]
    if values.dtype in _PACKED_FP4:
        if values.ndim == len(shape) + 1:  # [..., groups, bytes of a group]
            values = values.reshape(*values.shape[:-2], -1)
        check_shape(f"{name}, read as FP4 packed in pairs,", values, (*shape[:-1], shape[-1] // 2))
        values, blocks = _unpack_fp4(values[index]), [_MX_BLOCK]
    elif values.dtype in _EIGHT_BIT and not transposed:
        check_shape(name, values, shape)
        values, blocks = values[index], [*blocks, (1, shape[-1]), (shape[-2], shape[-1])]
        if expert is not None:  # one scale for gate and one for up
            blocks.append((shape[-2] // 2, shape[-1]))
    else:
        raise ValueError(f"{name} is stored as {values.dtype}, which is not supported for it")

    if expert is not None and scale.size > 1:
        check_shape(scale_name, scale, (shape[0], *scale.shape[1:]))
        scale = scale[expert]
    return _with_scale(values, _as_float32(scale_name, scale), blocks, scale_name)


def check_shape(name: str, tensor: np.ndarray, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tensor.shape}, but config.json implies {shape}")


def _with_scale(values: np.ndarray, scale: np.ndarray, blocks: list[Block], name: str) -> Matrix:
    rows, columns = values.shape
    grids = [(-(-rows // height), -(-columns // width)) for height, width in blocks]
    scale = scale.reshape(-1, 1) if scale.ndim < 2 or scale.size == 1 else scale
    if scale.shape not in grids:
        raise ValueError(
            f"{name} has shape {scale.shape}, but a {values.shape} matrix in blocks of "
            f"{blocks[0]} needs {grids[0]}"
        )
    height, width = blocks[grids.index(scale.shape)]
    return Matrix(values, scale.repeat(height, axis=0)[:rows], width)


def _as_float32(name: str, scale: np.ndarray) -> np.ndarray:
    if scale.dtype == np.uint8:
        scale = scale.view(jnp.float8_e8m0fnu)
    if scale.dtype not in (*_FLOATS, jnp.float8_e8m0fnu):
        raise ValueError(f"{name} is {scale.dtype}; a scale must be a float, e8m0 or its byte")
    return scale.astype(np.float32)


def _unpack_fp4(packed: np.ndarray) -> np.ndarray:
    pairs = packed.view(np.uint8)
    codes = np.stack([pairs & 0xF, pairs >> 4], axis=-1)
    return codes.reshape(len(pairs), -1).view(jnp.float4_e2m1fn)


@partial(jax.jit, static_argnums=2)
def _decode(values: Array, scale: Array, group: int) -> Array:
    return dequantize(QArray(values, scale, block=(1, group)))


@partial(jax.jit, static_argnums=2)
def _widen_fp4(values: Array, scale: Array, group: int) -> tuple[Array, Array, Array]:
    # Under a power-of-two scale, e4m3 holds FP4 groups whose exponents are up to 14 apart.
    exact = _decode(values, scale, group)
    matrix = quantize(exact, FP8, FP8_BLOCK, scale_dtype=jnp.float8_e8m0fnu)
    rounded = jnp.any(dequantize(matrix) != exact)
    return matrix.qvalue, matrix.scale.astype(jnp.float32), rounded
