"""A layer's state: a flat dict of arrays, whose entries docs/reference/saved_state.md fixes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from jax_megamoe.layers.mesh import own_block, run_on_ranks, shard
from jax_megamoe.quant import Format, QArray, format_named, quantize_as
from jax_megamoe.quant.formats import find_format

Arrays = dict[str, Array]
Initializer = Callable[..., Any]

# Splits what a flax initialiser returns into the array and its partitioning annotation, if any.
Unbox = Callable[[Any], tuple[Array, Any]]


@dataclass(frozen=True)
class Weight:
    """One float or integer array of a layer, or one quantised matrix."""

    name: str  # From which `keys_of` makes its keys in the state.
    shape: tuple[int, ...]  # Over all ranks.
    dtype: DTypeLike
    init: Initializer  # As in flax. It always sees a matrix as `(in, out)`.
    split: tuple[Any, ...] = ()  # The mesh axes that split each of its first axes.
    trainable: bool = True
    format: Format | None = None
    transposed: bool = False  # The matrix, or each of a stack, is stored `(out, in)`.
    annotated: bool = False  # Partitioning metadata on `init` is meant for this array.
    adapter: bool = False  # It is a factor of a low-rank adapter.
    layered: bool = False  # Its first axis is one of layers.

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(*self.split, *[None] * (len(self.shape) - len(self.split)))

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """Its leading axes, of layers and of matrices, which the initialiser does not see."""
        return self.shape[: max(len(self.shape) - 2, self.layered)]

    @property
    def keys(self) -> tuple[str, ...]:
        return keys_of(self.name, self.format.name if self.format else None)

    @property
    def specs(self) -> dict[str, PartitionSpec]:
        """How each of its entries is split. Every rank has a scale that spans a whole axis."""
        if self.format is None:
            return {self.name: self.spec}
        *stack, rows, columns = self.spec
        return {
            key: PartitionSpec(*stack, height and rows, width and columns)
            for key, (height, width) in zip(self.keys, self.format.leaves.values(), strict=True)
        }

    def quantized(self, name: str | None) -> "Weight":
        """Frozen in that format, and `(out, in)`: 8-bit tensor cores contract the last axis."""
        if name is None:
            return self
        step = 1 if self.transposed else -1
        matrix = replace(self, shape=self.shape[::step], split=self.spec[::step], transposed=True)
        return replace(matrix, format=format_named(name), trainable=False, annotated=False)

    def in_layers(self, count: int) -> "Weight":
        return replace(self, shape=(count, *self.shape), split=(None, *self.split), layered=True)

    def of_one_layer(self) -> "Weight":
        return replace(self, shape=self.shape[1:], split=self.split[1:], layered=False)

    def encode(self, value: Array) -> Array | QArray:
        """Float values, which lie as this weight's do, in its format."""
        return quantize_as(value, self.format) if self.format else value

    def entries(self, value: Any, mesh: Mesh | None = None) -> Arrays:
        """The part of the state that holds an encoded `value`, sharded if there is a mesh."""
        leaves = zip(self.specs.items(), jax.tree.leaves(value), strict=True)
        return {key: a if mesh is None else shard(a, mesh, spec) for (key, spec), a in leaves}

    def draw(self, key: Array, unbox: Unbox, mesh: Mesh | None) -> Arrays:
        if not self.stack_shape:
            return self.entries(self.draw_one(key, unbox), mesh)
        # The initialiser may have changed since it was compiled, as may an array that it holds.
        traced = jax.make_jaxpr(lambda key: unbox(self._initial(key))[0])(key)
        formula = object() if traced.consts else str(traced)
        nameless = replace(self, name="")  # so that gate and up share one compilation
        return self.entries(_draw_stack(nameless, formula, unbox, mesh, key), mesh)

    def draw_one(self, key: Array, unbox: Unbox) -> Array | QArray:
        """Initial values: of the whole array, or of one matrix of a stack."""
        value, _ = unbox(self._initial(key))
        return self.encode(value.T if self.transposed else value)

    def check_format(self, keys: Iterable[str]) -> None:
        """Raises if these keys of a state hold this weight in another format."""
        own = self.format and self.format.name
        for format in formats_of(keys, self.name):
            if format != own:
                raise ValueError(
                    f"the state holds {keys_of(self.name, format)[0]!r}, so it is that of a layer "
                    f"with quantize={format or False!r}, but this layer has "
                    f"quantize={own or False!r}: load it into a layer of its own format"
                )

    def check_codes(self, arrays: Arrays) -> None:
        """Raises if a quantised weight's codes have another format's type."""
        found = arrays[key := self.keys[0]].dtype
        if self.format and found != (qtype := self.format.qtype):
            raise ValueError(
                f"the layer's {key!r} is {found}, but quantize={self.format.name!r} needs {qtype}: "
                "the state has been cast, or is that of a layer of another format"
            )

    def annotation(self, unbox: Unbox) -> Any:
        """The partitioning that the initialiser asks for, or None."""
        found: list[Any] = [None]
        if self.annotated:  # nnx's box is no pytree, so it cannot be the traced result
            jax.eval_shape(lambda: found.append(unbox(self._initial(jax.random.key(0)))[1]))
        return found[-1]

    def _initial(self, key: Array) -> Any:
        shape = self.shape[len(self.stack_shape) :]  # its fans must not count a stack's length
        return self.init(key, shape[::-1] if self.transposed else shape, self.dtype)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _draw_stack(weight: Weight, formula: Any, unbox: Unbox, mesh: Mesh | None, key: Array) -> Any:
    """With a mesh each rank draws its own experts, since all of them may not fit on one."""
    keys, specs = jax.random.split(key, weight.stack_shape), list(weight.specs.values())

    def draw(keys: Array) -> list[Array]:
        if keys.ndim == 2:  # a layer at a time, since the floats behind codes may not fit either
            return lax.map(draw, keys)
        if keys.ndim == 1:
            return jax.vmap(draw)(keys)
        leaves = jax.tree.leaves(weight.draw_one(keys, unbox))
        if mesh is None:
            return leaves
        return [own_block(a, spec[-a.ndim :]) for a, spec in zip(leaves, specs, strict=True)]

    if mesh is None:
        return draw(keys)
    return run_on_ranks(draw, mesh, (keys,), (PartitionSpec(*weight.spec[: keys.ndim]),), specs)


def keys_of(name: str, format: str | None) -> tuple[str, ...]:
    """A float weight's key, or those of a quantised one's codes and scales.

    The keys name the format, because Orbax casts an array to whatever dtype is asked for: under one
    name, int4 state would open as MXFP4 without a word. FP8 keeps the keys of version 1.
    """
    if format is None:
        return (name,)
    stem = name if format == "fp8" else f"{name}_{format}"
    return tuple(f"{stem}_{leaf}" for leaf in format_named(format).leaves)


def formats_of(keys: Iterable[str], name: str) -> list[str | None]:
    """The formats in which a state with these keys holds a weight. None is floats."""
    found: list[str | None] = []
    for key in keys:
        if key == name:
            found.append(None)
        elif key.startswith(f"{name}_") and key.endswith("_qvalue"):
            format = key[len(name) + 1 : -len("_qvalue")] or "fp8"
            found += [format] if find_format(format) else []
    return found


def fetch(arrays: Mapping[str, Any], name: str) -> Any:
    """The array or `QArray` of the weight called `name`, or None."""
    for format in filter(None, formats_of(arrays, name)):
        leaves = lax.stop_gradient([arrays[key] for key in keys_of(name, format)])
        return format_named(format).assemble(*leaves)
    return arrays.get(name)
