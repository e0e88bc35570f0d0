"""A layer's state: a flat dict of arrays. docs/layers.md fixes its layout for all releases."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_megamoe.moe.storage import FP8, FP8_BLOCK
from jax_megamoe.quant import QArray, quantize

Arrays = dict[str, Array]
Initializer = Callable[..., Any]

# Splits what a flax initialiser returns into the array and its partitioning annotation, if any.
Unbox = Callable[[Any], tuple[Array, Any]]


@dataclass(frozen=True)
class Weight:
    """One float or integer array of a layer, or one matrix kept in FP8.

    Attributes:
        name: its key in the state. A quantised one is kept as `name_qvalue` and `name_scale`.
        shape: over all ranks.
        spec: how it is split between ranks, one entry per axis.
        init: a flax-style initialiser, which always sees a matrix as `(in, out)`.
        transposed: the matrix, or each of a stack, is stored `(out, in)`.
        annotated: partitioning metadata on `init` is meant for this array.
    """

    name: str
    shape: tuple[int, ...]
    dtype: DTypeLike
    spec: PartitionSpec
    init: Initializer
    trainable: bool = True
    quantized: bool = False
    transposed: bool = False
    annotated: bool = False

    @property
    def keys(self) -> tuple[str, ...]:
        return quantized_keys(self.name) if self.quantized else (self.name,)

    def as_fp8(self) -> "Weight":
        return replace(self, quantized=True, trainable=False, transposed=True, annotated=False)

    def draw(self, key: Array, unbox: Unbox) -> Array | QArray:
        """Initial values: of the whole array, or of one matrix of a stack."""
        value, _ = unbox(self._initial(key))
        value = value.T if self.transposed else value
        return to_fp8(value) if self.quantized else value

    def annotation(self, unbox: Unbox) -> Any:
        """The partitioning that the initialiser asks for, or None."""
        found: list[Any] = [None]
        if self.annotated:  # nnx's box is no pytree, so it cannot be the traced result
            jax.eval_shape(lambda: found.append(unbox(self._initial(jax.random.key(0)))[1]))
        return found[-1]

    def _initial(self, key: Array) -> Any:
        shape = self.shape[-2:]  # the initialiser's fans must not count a stack's length
        return self.init(key, shape[::-1] if self.transposed else shape, self.dtype)


def to_fp8(matrix: ArrayLike) -> QArray:
    return quantize(matrix, FP8, FP8_BLOCK)


def quantized_keys(name: str) -> tuple[str, str]:
    return f"{name}_qvalue", f"{name}_scale"


def store(name: str, value: Array | QArray) -> Arrays:
    """The state entries that hold `value`."""
    if isinstance(value, QArray):
        return dict(zip(quantized_keys(name), (value.qvalue, value.scale), strict=True))
    return {name: value}


def fetch(arrays: Mapping[str, Array], name: str) -> Any:
    """The array or `QArray` that `store` filed under `name`, or None."""
    qvalue, scale = quantized_keys(name)
    if qvalue in arrays:
        return QArray(arrays[qvalue], arrays[scale], block=FP8_BLOCK)
    return arrays.get(name)


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"{name} must be a positive int; got {size!r}")
