"""From a matrix's tensors to its floats or its `QArray`, whichever way they are packed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jax_megamoe.checkpoints.declarations import Packing, Rule
from jax_megamoe.checkpoints.schemes import FLOATS, Tensors, check_shape
from jax_megamoe.quant import QArray, dequantize
from jax_megamoe.quant.blocks import Block, Shape, grid_shape
from jax_megamoe.quant.formats import FP8
from jax_megamoe.quant.qtypes import E2M1, E4M3, E8M0, INT4, INT8, is_integer

HostMatrix = np.ndarray | QArray
"""`[out, in]`, in NumPy's arrays."""

_FP8_CODES = (E4M3, jnp.float8_e5m2)


def decode(tensors: Tensors, shape: Shape) -> HostMatrix:
    """The matrix of this `(out, in)` that the tensors hold."""
    if tensors.is_quantized:
        matrix = _scaled(_unpacked(tensors, shape))
    else:
        matrix = tensors.checked("values", shape)
    if "input_factors" not in tensors:
        return matrix
    factors = tensors.checked("input_factors", shape[1:])
    return as_float(matrix).astype(np.float32) * factors.astype(np.float32)


def as_float(matrix: HostMatrix) -> np.ndarray:
    return np.asarray(dequantize(matrix)) if isinstance(matrix, QArray) else matrix


def blocks_that_fit(tensors: Tensors, shape: Shape) -> list[Block]:
    """The blocks in which a matrix of `shape` has as many scales as these, likeliest first."""
    grid = _grid(tensors).shape
    return [block for block in _blocks(tensors) if grid_shape(shape, block) == grid]


def _scaled(tensors: Tensors) -> HostMatrix:
    """The matrix whose codes have been unpacked."""
    codes, scale, outer_scale = tensors["values"], _grid(tensors), None
    block = _block(tensors, codes.shape)
    if scale.dtype == E4M3:
        outer_scale = _outer_scale(tensors)
    elif "outer_divisor" in tensors or ("outer_scale" in tensors and not is_integer(codes.dtype)):
        # Beside integers, ModelOpt's second scale is for a kernel's own rounding to FP8.
        scale = scale.astype(np.float32) * _outer_scale(tensors)
    zero_point = _zero_points(tensors, scale.shape)
    matrix = QArray(codes, scale, zero_point, block=block, outer_scale=outer_scale)
    if "column_groups" in tensors:
        return _in_column_order(matrix, tensors)
    if any(rule.reordered for rule in tensors.rules):
        raise ValueError(f"{tensors.names['values']} is declared desc_act, but has no g_idx")
    return matrix


def _grid(tensors: Tensors) -> np.ndarray:
    """The scales as floats in two axes."""
    name, grid = tensors.names["scale"], tensors["scale"]
    grid = grid.view(E8M0) if grid.dtype == np.uint8 else grid
    if grid.dtype not in (*FLOATS, E8M0, E4M3):
        raise ValueError(f"{name} is {grid.dtype}; a scale must be a float, e8m0 or its byte")
    if grid.ndim == 4 and grid.shape[1::2] == (1, 1):  # ModelOpt keeps the blocks' own axes
        grid = grid[:, 0, :, 0]
    grid = grid.reshape(-1, 1) if grid.ndim < 2 or grid.size == 1 else grid
    return grid.astype(np.float32) if grid.dtype == np.float64 else grid


def _blocks(tensors: Tensors) -> list[Block]:
    """Those that are declared, then those that need no declaring."""
    declared = [rule.block for rule in tensors.rules if rule.block]
    if (dtype := _grid(tensors).dtype) == E4M3:
        return [block for block in declared if block[0] == 1] or [(1, 16)]
    microscaled: list[Block] = [(1, 32)] if dtype == E8M0 else []
    if declared:
        return [*declared, *microscaled, (1, None), (None, None)]
    # One scale for a whole matrix is named so, even where that is a single block of FP8.
    return [(None, None), *microscaled, (1, None), FP8.block]


def _block(tensors: Tensors, shape: Shape) -> Block:
    subject = f"{tensors.names['scale']} has shape {_grid(tensors).shape}"
    if not (fitting := blocks_that_fit(tensors, shape)):
        needs = (f"{block} needs {grid_shape(shape, block)}" for block in _blocks(tensors))
        raise ValueError(f"{subject}, but a {shape} matrix in blocks of {', of '.join(needs)}")
    extents = {tuple(min(b or n, n) for b, n in zip(each, shape, strict=True)) for each in fitting}
    if len(extents) > 1:
        raise ValueError(
            f"{subject}, which fits blocks of each of {fitting}, and the checkpoint does not say "
            "which this matrix has"
        )
    return fitting[0]


def _outer_scale(tensors: Tensors) -> np.ndarray:
    """ModelOpt stores the factor, and compressed-tensors its reciprocal."""
    roles = [role for role in ("outer_scale", "outer_divisor") if role in tensors]
    if len(roles) != 1 or tensors[roles[0]].size != 1:
        found = {tensors.names[role]: tensors[role].shape for role in roles}
        raise ValueError(
            f"{tensors.names['scale']} is that of NVFP4, so it needs one weight_scale_2 or "
            f"weight_global_scale beside it; got {found}"
        )
    value = tensors[roles[0]].astype(np.float32).reshape(1, 1)
    return value if "outer_scale" in tensors else 1 / value


def _zero_points(tensors: Tensors, grid: Shape) -> np.ndarray | None:
    """None for a symmetric matrix, which may store zeros."""
    is_symmetric = not any(rule.zero_points for rule in tensors.rules)
    if "zero_point" not in tensors:
        if is_symmetric:
            return None
        raise ValueError(
            f"{tensors.names['values']} is declared asymmetric, but has no zero points"
        )
    name, points = tensors.names["zero_point"], tensors["zero_point"]
    qtype = tensors["values"].dtype
    if points.dtype == np.int32:  # packed like the codes, but down the columns
        points = _from_words(name, points.T, grid[::-1], qtype).T
    points = check_shape(name, points.reshape(-1, 1) if points.ndim < 2 else points, grid)
    if is_symmetric and points.astype(np.float32).any():
        raise ValueError(f"{name} is not zero, but its scheme is declared symmetric")
    return None if is_symmetric else points.astype(qtype)


def _in_column_order(matrix: QArray, tensors: Tensors) -> HostMatrix:
    """GPTQ's activation order gives each column a group of its own choosing."""
    index, count = tensors.checked("column_groups", matrix.shape[1:]), matrix.block_scale.shape[1]
    in_order = np.arange(len(index)) // (matrix.block[1] or len(index))
    if (index == -1).all() or np.array_equal(index, in_order):
        return matrix
    if index.min() < 0 or index.max() >= count:
        name = tensors.names["column_groups"]
        raise ValueError(f"{name} names groups outside the {count} that have scales")
    grids = jax.tree.map(lambda grid: grid[:, index], (matrix.scale, matrix.zero_point))
    return as_float(QArray(matrix.qvalue, *grids, block=(matrix.block[0], 1)))


# Each packing is undone by a function, which gives by role the arrays that it changes, or None if
# the tensors are not packed in its way.
Unpacked = dict[str, np.ndarray] | None


def _unpacked(tensors: Tensors, shape: Shape) -> Tensors:
    """With one code for each weight, and only the rules that pack codes as they were."""
    values = tensors["values"]
    rules = sorted(tensors.rules, key=lambda rule: rule.packing == "floats")  # bytes may be either
    if not rules or values.dtype in _FP8_CODES:  # which need no declaring
        rules.append(Rule())
    for rule in rules:
        if changed := _UNPACKERS[rule.packing](tensors, shape, rule):
            alike = [r for r in rules if (r.packing, r.qtype) == (rule.packing, rule.qtype)]
            return replace(tensors, arrays=tensors.arrays | changed, rules=alike)
    raise ValueError(
        f"{tensors.names['values']} is stored as {values.dtype} of shape {values.shape}, which is "
        f"no {shape} matrix in a scheme that the checkpoint declares for it"
    )


def _floats(tensors: Tensors, shape: Shape, rule: Rule) -> Unpacked:
    values, (rows, columns) = tensors["values"], shape
    if values.dtype in _FP8_CODES:
        return {"values": tensors.checked("values", shape)}
    if values.dtype not in (np.uint8, np.int8):
        return None
    if values.ndim == 3:  # [out, groups, bytes of a group]
        values = values.reshape(len(values), -1)
    name = f"{tensors.names['values']}, read as FP4 packed in pairs,"
    return {"values": _nibbles(check_shape(name, values, (rows, columns // 2))).view(E2M1)}


def _integers(tensors: Tensors, shape: Shape, rule: Rule) -> Unpacked:
    """Words along the inputs, or a code in each int8."""
    values, qtype = tensors["values"], np.dtype(rule.qtype)
    if values.dtype == np.int32 and values.shape == _in_words(shape, qtype):
        return {"values": _from_words(tensors.names["values"], values, shape, qtype)}
    if values.dtype != np.int8 or values.shape != shape:
        return None
    fits = qtype == INT8 or (values.min() >= -8 and values.max() < 8)
    return {"values": values.astype(qtype, copy=False)} if fits else None


def _row_pairs(tensors: Tensors, shape: Shape, rule: Rule) -> Unpacked:
    """The two int4 codes in a byte are of neighbouring outputs."""
    values, (rows, columns) = tensors["values"], shape
    is_packed = values.dtype == np.uint8 and values.shape == (rows // 2, columns)
    return {"values": _nibbles(values.T).T.view(INT4)} if is_packed else None


def _awq(tensors: Tensors, shape: Shape, rule: Rule) -> Unpacked:
    """`[in, out / 8]`. A word holds outputs 0, 2, 4, 6, 1, 3, 5, 7, and so do the zero points'."""
    if not _is_qweight(tensors) or len(tensors["values"]) != shape[1]:
        return None
    _qtype_of(tensors, 32 * tensors["values"].shape[1] / shape[0], {4: INT4})

    def unpack(role: str, count: int) -> np.ndarray:
        words = tensors.checked(role, (count, shape[0] // 8)).T
        fields = _from_words(tensors.names[role], words, (len(words), 8 * count), INT4)
        return fields.reshape(-1, count, 2, 4).transpose(0, 3, 2, 1).reshape(-1, count)

    scale = tensors["scale"]
    points = {"zero_point": unpack("zero_point", len(scale))} if "zero_point" in tensors else {}
    return {"values": unpack("values", shape[1]), "scale": scale.T} | points


def _gptq(add_one: Callable, tensors: Tensors, shape: Shape, rule: Rule) -> Unpacked:
    """`[in, out]`, with words along the inputs. Those of the zero points lie along the outputs."""
    words, scale = tensors["values"], tensors["scale"]
    if not _is_qweight(tensors) or words.shape[1] != shape[0]:
        return None
    qtype = _qtype_of(tensors, 32 * len(words) / shape[1], {4: INT4, 8: INT8})
    codes = _from_words(tensors.names["values"], words.T, shape, qtype)
    if "zero_point" not in tensors:
        return {"values": codes, "scale": scale.T}
    ones, tops = (0x11111111, 0x88888888) if qtype == INT4 else (0x01010101, 0x80808080)
    points = add_one(tensors["zero_point"].view(np.uint32), np.uint32(ones), np.uint32(tops))
    return {"values": codes, "scale": scale.T, "zero_point": points.view(np.int32).T}


# Version 1 of GPTQ stores each zero point less one, and its writers differ where that is 0.
# GPTQModel borrows from the next field of the word, AutoRound stores 0, and AutoGPTQ wraps.
# The borrow is undone exactly. AutoRound's zero point is read as 1, as AutoRound reads it. AutoGPTQ
# overwrites the rest of the word, and those lost zero points are read as 0, as its CPU code reads
# them without `desc_act`.
_UNPACKERS: dict[Packing, Callable[[Tensors, Shape, Rule], Unpacked]] = {
    "floats": _floats,
    "integers": _integers,
    "row_pairs": _row_pairs,
    "awq": _awq,
    "gptq_v2": partial(_gptq, lambda words, ones, tops: words),
    "gptq": partial(_gptq, lambda words, ones, tops: words + ones),
    "autogptq": partial(_gptq, lambda words, ones, tops: ((words & ~tops) + ones) ^ (words & tops)),
}


def _is_qweight(tensors: Tensors) -> bool:
    packed = [tensors[role] for role in ("values", "zero_point") if role in tensors]
    return tensors.is_qweight and all(a.dtype == np.int32 and a.ndim == 2 for a in packed)


def _qtype_of(tensors: Tensors, bits: float, supported: dict[float, np.dtype]) -> np.dtype:
    if bits not in supported:
        raise ValueError(
            f"{tensors.names['values']} has {bits:g} bits for each weight; the supported widths "
            f"of its packing are {list(supported)}"
        )
    return supported[bits]


def _in_words(shape: Shape, qtype: np.dtype) -> Shape:
    return grid_shape(shape, (1, 32 // jax.dtypes.itemsize_bits(qtype)))


def _from_words(name: str, words: np.ndarray, shape: Shape, qtype: np.dtype) -> np.ndarray:
    """Words are filled from the bottom, with integers to which half their range has been added."""
    data = np.ascontiguousarray(check_shape(name, words, _in_words(shape, qtype))).view(np.uint8)
    signed = _nibbles(data ^ 0x88) if qtype == INT4 else data ^ 0x80
    return signed.view(qtype)[:, : shape[1]]


def _nibbles(packed: np.ndarray) -> np.ndarray:
    """The halves of each byte of the last axis, the low one first."""
    pairs = np.ascontiguousarray(packed).view(np.uint8)
    return np.stack([pairs & 0xF, pairs >> 4], axis=-1).reshape(len(pairs), -1)
