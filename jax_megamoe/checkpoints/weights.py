"""Reads experts' matrices and biases into host memory, in any layout, as a layer keeps them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_megamoe.checkpoints import schemes
from jax_megamoe.checkpoints.layouts import Layout, Stored
from jax_megamoe.checkpoints.schemes import Matrix, check_shape, find
from jax_megamoe.checkpoints.shards import Checkpoint
from jax_megamoe.layers.state import keys_of

HostArrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Bank:
    """The routed experts of a block, or its shared ones.

    Attributes:
        prefix: of their keys in the layer's state: "" or "shared_".
        layouts: those that they may be stored in, with the tensors' full stems.
        count: of experts.
        features: of an expert's input and output.
        width: of its intermediate.
        biased: each matrix has a bias.
    """

    prefix: str
    layouts: Sequence[Layout]
    count: int
    features: int
    width: int
    biased: bool

    def shape(self, stored: Stored) -> tuple[int, int]:
        """`(out, in)` of one expert's part of a tensor."""
        if stored.holds == ("down",):
            return self.features, self.width
        return len(stored.holds) * self.width, self.features


class ExpertReader:
    """Reads experts in `format`, or as floats of `dtype`; with neither, as they are decoded."""

    def __init__(self, checkpoint: Checkpoint, format: str | None, dtype: Any) -> None:
        self._checkpoint, self._format, self._dtype = checkpoint, format, dtype
        self._blocks = schemes.declared_blocks(checkpoint)
        self.rounded: list[str] = []  # FP4 matrices that FP8 could not hold exactly

    def read(self, bank: Bank, experts: Iterable[int]) -> HostArrays:
        """These experts, stacked, under their keys in the layer's state."""
        layout = find_layout(self._checkpoint, bank)
        each = [self._read_expert(bank, layout, expert) for expert in experts]
        # Stacking copies, as it must: on a CPU, JAX may go on using the memory.
        return {key: np.stack([arrays[key] for arrays in each]) for key in each[0]}

    def read_floats(self, stem: str, shape: tuple[int, int]) -> np.ndarray:
        """One `[out, in]` matrix that the layer keeps in floats, however it is stored."""
        return schemes.read_matrix(self._checkpoint, stem, shape, self._blocks).as_float()

    def _read_expert(self, bank: Bank, layout: Layout, expert: int) -> HostArrays:
        arrays: HostArrays = {}
        for stored in layout:
            stem = stored.stem.format(expert=expert)
            if not find(self._checkpoint, stem, schemes.VALUE_SUFFIXES):
                raise ValueError(f"{self._checkpoint.name} has no weights for {stem}")
            matrix = self._read_matrix(bank, stored, stem, expert)
            bias = self._read_bias(bank, stored, stem, expert) if bank.biased else None
            for name, rows in stored.outputs(bank.shape(stored)[0]).items():
                arrays |= self._convert(bank.prefix + name, matrix.rows(rows), stem)
                if bias is not None:
                    arrays[f"{bank.prefix}{name}_bias"] = self._float(bias[rows])
        return arrays

    def _read_matrix(self, bank: Bank, stored: Stored, stem: str, expert: int) -> Matrix:
        shape: tuple[int, ...] = bank.shape(stored)
        if stored.joined:
            rows, columns = shape[::-1] if stored.transposed else shape
            whole = (bank.count * rows, columns)
            matrix = schemes.read_matrix(self._checkpoint, stem, whole, self._blocks)
            matrix = matrix.rows(slice(expert * rows, (expert + 1) * rows))
            return Matrix(matrix.as_float().T) if stored.transposed else matrix
        return schemes.read_matrix(
            self._checkpoint,
            stem,
            (bank.count, *shape) if stored.stacked else shape,
            self._blocks,
            expert=expert if stored.stacked else None,
            transposed=stored.transposed,
        )

    def _read_bias(self, bank: Bank, stored: Stored, stem: str, expert: int) -> np.ndarray:
        name = find(self._checkpoint, stem, schemes.BIAS_SUFFIXES) or f"{stem}.bias"
        bias, outputs = self._checkpoint[name], bank.shape(stored)[0]
        check_shape(name, bias, (bank.count, outputs) if stored.stacked else (outputs,))
        return bias[expert] if stored.stacked else bias

    def _convert(self, name: str, matrix: Matrix, stem: str) -> HostArrays:
        if self._format is None:
            return {name: self._float(matrix.as_float())}
        *arrays, rounded = matrix.as_format(self._format)
        if rounded:
            self.rounded.append(stem)
        return dict(zip(keys_of(name, self._format), arrays, strict=True))

    def _float(self, array: np.ndarray) -> np.ndarray:
        return array.astype(self._dtype or jnp.result_type(array), copy=False)


def find_layout(checkpoint: Checkpoint, bank: Bank) -> Layout:
    """The layout that the checkpoint has most tensors of. Shapes decide between equal names."""

    def names(layout: Layout) -> list[str | None]:
        stems = (stored.stem.format(expert=0) for stored in layout)
        return [find(checkpoint, stem, schemes.VALUE_SUFFIXES) for stem in stems]

    def fits(stored: Stored, name: str | None) -> bool:
        shape = bank.shape(stored)[:: -1 if stored.transposed else 1]
        return name is not None and checkpoint[name].shape[-2:] == shape

    best = max(bank.layouts, key=lambda layout: sum(map(bool, names(layout))) / len(layout))
    if not any(found := names(best)):
        stems = dict.fromkeys(layout[0].stem.format(expert=0) for layout in bank.layouts)
        raise ValueError(f"{checkpoint.name} has no weights for {' or '.join(stems)}")
    alike = [layout for layout in bank.layouts if names(layout) == found]
    if len(alike) == 1:
        return best
    # One tensor may be square, but gate_up and down cannot both be.
    return next((layout for layout in alike if all(map(fits, layout, found))), best)
