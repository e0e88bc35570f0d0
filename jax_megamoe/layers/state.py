"""A layer's state: a flat dict of arrays. docs/layers.md fixes its layout for all releases."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jax_megamoe.moe.storage import STORAGES
from jax_megamoe.quant import QArray

Arrays = dict[str, Array]
Initializer = Callable[..., Any]

# Splits what a flax initialiser returns into the array and its partitioning annotation, if any.
Unbox = Callable[[Any], tuple[Array, Any]]


@dataclass(frozen=True)
class Weight:
    """One float or integer array of a layer, or one quantised matrix.

    Attributes:
        name: from which `keys_of` makes its keys in the state.
        shape: over all ranks.
        spec: how it is split between ranks, one entry per axis.
        init: a flax-style initialiser, which always sees a matrix as `(in, out)`.
        format: what it is quantised to, as in `Experts.quantize`, or None.
        transposed: the matrix, or each of a stack, is stored `(out, in)`.
        annotated: partitioning metadata on `init` is meant for this array.
    """

    name: str
    shape: tuple[int, ...]
    dtype: DTypeLike
    spec: PartitionSpec
    init: Initializer
    trainable: bool = True
    format: str | None = None
    transposed: bool = False
    annotated: bool = False

    @property
    def keys(self) -> tuple[str, ...]:
        return keys_of(self.name, self.format)

    @property
    def specs(self) -> dict[str, PartitionSpec]:
        """How each of its entries is split. Every rank has a scale that spans a whole row."""
        specs = dict.fromkeys(self.keys, self.spec)
        if self.format and STORAGES[self.format].block[-1] is None:
            specs[self.keys[1]] = PartitionSpec(*self.spec[:-1], None)
        return specs

    def quantized(self, format: str) -> "Weight":
        return replace(self, format=format, trainable=False, transposed=True, annotated=False)

    def encode(self, value: Array) -> Array | QArray:
        """Float values, which lie as this weight's do, in its format."""
        return STORAGES[self.format].quantize(value) if self.format else value

    def entries(self, value: Array | QArray) -> Arrays:
        """The part of the state that holds an encoded `value`."""
        return dict(zip(self.keys, jax.tree.leaves(value), strict=True))

    def draw(self, key: Array, unbox: Unbox) -> Array | QArray:
        """Initial values: of the whole array, or of one matrix of a stack."""
        value, _ = unbox(self._initial(key))
        return self.encode(value.T if self.transposed else value)

    def check_format(self, keys: Container[str]) -> None:
        """Raises if these keys of a state hold this weight in another format."""
        for format in (None, *STORAGES):
            key = keys_of(self.name, format)[0]
            if format != self.format and key in keys:
                raise ValueError(
                    f"the state holds {key!r}, so it is that of a layer with "
                    f"quantize={format or False!r}, but this layer has "
                    f"quantize={self.format or False!r}: load it into a layer of its own format"
                )

    def check_codes(self, arrays: Arrays) -> None:
        """Raises if a quantised weight's codes have another format's type."""
        found = arrays[key := self.keys[0]].dtype
        if self.format and found != (qtype := STORAGES[self.format].qtype):
            raise ValueError(
                f"the layer's {key!r} is {found}, but quantize={self.format!r} needs {qtype}: "
                "the state has been cast, or is that of a layer of another format"
            )

    def annotation(self, unbox: Unbox) -> Any:
        """The partitioning that the initialiser asks for, or None."""
        found: list[Any] = [None]
        if self.annotated:  # nnx's box is no pytree, so it cannot be the traced result
            jax.eval_shape(lambda: found.append(unbox(self._initial(jax.random.key(0)))[1]))
        return found[-1]

    def _initial(self, key: Array) -> Any:
        shape = self.shape[-2:]  # the initialiser's fans must not count a stack's length
        return self.init(key, shape[::-1] if self.transposed else shape, self.dtype)


def keys_of(name: str, format: str | None) -> tuple[str, ...]:
    """A float weight's key, or those of a quantised one's codes and scales.

    The keys name the format, because Orbax casts an array to whatever dtype is asked for: under one
    name, int4 state would open as MXFP4 without a word. FP8 keeps the keys of version 1.
    """
    if format is None:
        return (name,)
    stem = name if format == "fp8" else f"{name}_{format}"
    return f"{stem}_qvalue", f"{stem}_scale"


def fetch(arrays: Mapping[str, Array], name: str) -> Any:
    """The array or `QArray` of the weight called `name`, or None."""
    for format, storage in STORAGES.items():
        qvalue, scale = keys_of(name, format)
        if qvalue in arrays:
            return QArray(arrays[qvalue], arrays[scale], block=storage.block)
    return arrays.get(name)


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"{name} must be a positive int; got {size!r}")
