"""The options that every layer takes, and the checks of them and of its state."""

import math
import numbers
from collections.abc import Callable, Collection, Hashable
from dataclasses import FrozenInstanceError, dataclass, field, fields, replace
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from jax_megamoe.layers.mesh import as_entry, bound_ranks, own_block
from jax_megamoe.layers.state import Arrays, Initializer, Unbox, Weight, formats_of
from jax_megamoe.quant.formats import NAMED, family_of, find_format, format_named
from jax_megamoe.runtime.arguments import INT32_MAX
from jax_megamoe.runtime.axes import Axes, as_axes, count_ranks
from jax_megamoe.runtime.choice import check_name
from jax_megamoe.runtime.rows import checked_compute_dtype, row_dtypes
from jax_megamoe.runtime.workspace import PeerWorkspace

Class = TypeVar("Class", bound=type)
Quantize = bool | str | tuple[tuple[str, str], ...]
"""One format for all the kernels, or pairs of a kernel's name and its format."""


def lecun_normal(key: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Array:
    """The default initialiser. JAX's own is a closure, which `pickle` refuses."""
    return jax.nn.initializers.lecun_normal()(key, shape, dtype)


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(field,))
def frozen(cls: Class) -> Class:
    """A frozen dataclass of keywords, which tells whoever sets one what to do instead."""

    def refuse(self: Any, name: str, *value: Any) -> None:
        raise FrozenInstanceError(f"a layer's config does not change in place: {how_to_set(name)}")

    dataclass(frozen=True, kw_only=True)(cls)
    cls.__setattr__ = cls.__delattr__ = refuse  # type: ignore[method-assign, assignment]
    return cls


def optional(default: Any, on: Any) -> Any:
    """An option that adds entries to the state when it is `on`. A bool needs no such mark."""
    return field(default=default, metadata={"on": on})


@frozen
class LayerConfig:
    """Options of every layer. Compiled programs are looked up by them, so none can change."""

    # Of the computation and the result. None promotes the input with the float kernels.
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32  # Of the trainable parameters.
    compute_dtype: DTypeLike | None = None  # Of the rows, as in the ops. Floats stay trainable.
    kernel_init: Initializer = lecun_normal  # Sees a matrix as `(in, out)`, however it is stored.
    bias_init: Initializer = jax.nn.initializers.zeros
    quantize: Quantize = False  # Keep the kernels frozen, in a format. True is "fp8".
    mesh: Mesh | None = None  # With it, the layer shards its state and does its own `shard_map`.
    # The axis or axes that split the kernels: of `mesh`, by default its only one, or without `mesh`
    # of the caller's `shard_map`.
    axis_name: Hashable | None = None
    workspace: PeerWorkspace | None = None  # For the kernel to reach its peers itself.
    implementation: str | None = None  # As in the ops. None takes the fastest.

    def weights(self) -> list[Weight]:
        """The layer's state, in the order in which it is initialised."""
        raise NotImplementedError

    def without_initializers(self) -> Self:
        """With the default ones, so that layers which compute alike are equal, and compile once."""
        defaults = {f.name: f.default for f in fields(self) if f.name.endswith("_init")}
        return replace(self, **defaults)  # type: ignore[arg-type]

    def compiled(self, step: Callable, *operands: Any) -> Any:
        """`step(self, *operands)` under `jit`. Other options trace it anew."""
        return jax.jit(step, static_argnums=0)(self.without_initializers(), *operands)

    def __deepcopy__(self, memo: dict) -> Self:
        """A copy runs on the same devices, and shares the workspace."""
        return replace(self)

    def check(self) -> None:
        """Raises if the options contradict each other, before any weight is drawn or loaded."""
        self._check_quantize()
        for option, value in vars(self).items():
            _check_immutable(option, value)
        check_name(self.implementation)
        allowed = row_dtypes(family_of(format_named(self.format or "fp8")))
        why = f"with quantize={self.format or False!r}"
        checked_compute_dtype(self.compute_dtype, allowed, why)
        if self.mesh is not None:
            names = self.mesh.axis_names
            if self.axis_name is None and len(self.axes) > 1:
                raise ValueError(f"axis_name must say which of the mesh's axes {names} to split on")
            for option, axes in self.splits.items():
                if not set(axes) <= set(names):
                    raise ValueError(f"{option}={as_entry(axes)!r} is not among the mesh's {names}")
        if len(set(self.state_axes)) < len(self.state_axes):
            raise ValueError(f"{', '.join(self.splits)} must name different axes: {self.splits}")
        if self.workspace is not None and not self.axes:
            raise ValueError("a workspace needs the mesh or the axis_name that it was made for")

    def require(self, holds: Any, option: str, wanted: str) -> None:
        if not holds:
            raise ValueError(f"{option} must be {wanted}; got {getattr(self, option)!r}")

    def check_sizes(self, *options: str) -> None:
        """Each must be a positive int, unless it is off, as it is by default."""
        for option in options:
            size, default = getattr(self, option), getattr(type(self), option, 1)
            if default or size not in (None, default):
                is_int = hasattr(size, "__index__") and not isinstance(size, bool)
                self.require(is_int and size >= 1, option, "a positive int")
                self.require(size <= INT32_MAX, option, "below 2^31")

    def check_split(self, option: str, by: str, *blocks: int | None) -> None:
        """Raises unless the ranks of one of the `splits` share that size in whole blocks."""
        size, ranks = getattr(self, option), self.num_ranks(self.splits[by])
        block = math.lcm(*filter(None, blocks))
        if ranks > 1 and size % (ranks * block):
            raise ValueError(
                f"{option}={size} must be a multiple of {ranks * block} to be split between the "
                f"{ranks} ranks of {by}={as_entry(self.splits[by])!r}"
                + (f" in whole scale blocks of {block}" if block > 1 else "")
            )

    def _check_quantize(self) -> None:
        match self.quantize:
            case None | False | True | 0 | 1:
                return
            case str(name) if find_format(name):
                return
            case tuple(pairs) if all(isinstance(p, tuple) and len(p) == 2 for p in pairs):
                for _, format in pairs:
                    format_named(format)
                return
        only_loaded = ": only from_pretrained takes that" * (self.quantize == "stored")
        raise ValueError(
            f"quantize must be False, True or one of {', '.join(map(repr, NAMED))}, a format that "
            "is spelled out as in 'e4m3_1xall_f32', or a tuple of (kernel, format) pairs; "
            f"got {self.quantize!r}{only_loaded}"
        )

    def format_of(self, kernel: str) -> str | None:
        """The name of what a kernel is quantised to, or None."""
        format = (
            dict(self.quantize).get(kernel) if isinstance(self.quantize, tuple) else self.quantize
        )
        if not format:
            return None
        return format_named(format).name if isinstance(format, str) else "fp8"

    @property
    def format(self) -> str | None:
        """That of the first kernel that is quantised, or None."""
        in_pairs = isinstance(self.quantize, tuple) and self.quantize
        return self.format_of(in_pairs[0][0] if in_pairs else "")

    @property
    def splits(self) -> dict[str, Axes]:
        """The mesh axes that split the state, by the option that names them."""
        if self.axis_name is None and self.mesh is not None:
            return {"axis_name": tuple(self.mesh.axis_names)}
        return {"axis_name": as_axes(self.axis_name)}

    @property
    def axes(self) -> Axes:
        return self.splits["axis_name"]

    @property
    def state_axes(self) -> Axes:
        return sum(self.splits.values(), ())

    @property
    def split(self) -> Any:
        """`axes` as one entry of a `PartitionSpec`, or as an op's `axis_name`."""
        return as_entry(self.axes)

    def num_ranks(self, axes: Axes) -> int:
        """How many ranks there are along these axes, as far as is known here."""
        if self.mesh is None:
            return bound_ranks(axes) or 1
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def on_one_rank(self) -> Self:
        """Without the options that say how ranks share the layer."""
        unset: dict[str, Any] = dict.fromkeys(["mesh", *self.splits, "workspace"])
        return replace(self, **unset)

    def as_seen_here(self) -> Self:
        """A layer is one rank's part inside the caller's `shard_map`, and whole outside it."""
        if bound_ranks(self.state_axes):
            return replace(self, mesh=None, axis_name=self.split)
        return self if self.mesh else self.on_one_rank()

    def check_kernels(self) -> None:
        """Raises if `quantize` names a kernel that the layer does not have."""
        kernels = [weight.name for weight in self.weights() if weight.format]
        named = dict(self.quantize) if isinstance(self.quantize, tuple) else {}
        if unknown := [name for name in named if name not in kernels]:
            raise ValueError(f"quantize names {unknown}, which are not among the layer's kernels")

    def specs(self) -> dict[str, PartitionSpec]:
        """How each entry of the state is split between ranks."""
        return {key: spec for weight in self.weights() for key, spec in weight.specs.items()}

    def draw(self, weight: Weight, key: Array, unbox: Unbox) -> Arrays:
        """A weight's initial arrays, sharded; in the caller's `shard_map`, this rank's part."""
        arrays = weight.draw(key, unbox, self.mesh)
        if self.mesh is None and bound_ranks(self.state_axes):
            return {name: own_block(arrays[name], spec) for name, spec in weight.specs.items()}
        return arrays

    def check_keys(self, keys: Collection[str]) -> None:
        """Raises if a state with these keys has an entry that this layer would ignore."""
        if not (spare := set(keys) - set(self.specs())):
            return
        for weight in self.weights():
            weight.check_format(spare)
        switches = (f for f in fields(self) if f.metadata or f.type is bool)
        on = {f.name: f.metadata.get("on", True) for f in switches}
        everything = replace(self, **on)
        for key in sorted(spare):
            if everything._has(key):
                lacking = (
                    f"{option}={getattr(self, option)!r}"
                    for option in on
                    if not replace(everything, **{option: getattr(self, option)})._has(key)
                )
                raise ValueError(
                    f"the state holds {key!r}, which a layer with {' and '.join(lacking)} would "
                    "ignore: make the layer with the options of the one that the state came from"
                )
            if key.endswith(("_lora_a", "_lora_b")):
                raise ValueError(
                    f"the state holds {key!r}, which would be ignored: these layers take no "
                    "adapters but those that MoE's own lora_rank makes"
                )

    def _has(self, key: str) -> bool:
        return any(formats_of([key], weight.name) for weight in self.weights())

    def weights_in(self, arrays: Arrays) -> list[Weight]:
        """`weights`, but without the axis of layers where a `scan` has taken it off an array."""
        return [
            w.of_one_layer() if w.layered and arrays[w.keys[0]].ndim < len(w.shape) else w
            for w in self.weights()
        ]

    def check_state(self, arrays: Arrays) -> None:
        """Raises unless the arrays are those of this layer, or of one rank of it."""
        for option, axes in self.splits.items() if self.mesh is None else ():
            count_ranks(axes, option)
        for weight in self.weights_in(arrays):
            weight.check_codes(arrays)
            key = weight.keys[0]
            shape = tuple(
                size // self.num_ranks(as_axes(entry)) if self.mesh is None else size
                for size, entry in zip(weight.shape, weight.spec, strict=True)
            )
            if arrays[key].shape != shape:
                raise ValueError(
                    f"the layer's {key!r} has shape {arrays[key].shape}; it should be {shape}"
                    + (f", one rank's part under {weight.spec}" if shape != weight.shape else "")
                )


def how_to_set(option: str) -> str:
    return f"use layer.config = dataclasses.replace(layer.config, {option}=...), or a new layer"


def is_number(value: Any, above: float = -math.inf) -> bool:
    return isinstance(value, numbers.Real) and above < float(value) < math.inf


def check_input(x: Any, width_name: str, width: int) -> None:
    if not isinstance(x, Array | np.ndarray) or not jnp.issubdtype(x.dtype, jnp.floating):
        found = x.dtype if isinstance(x, Array | np.ndarray) else type(x).__name__
        raise TypeError(f"x must be a float array; got {found}")
    if x.shape[-1:] != (width,):
        raise ValueError(f"x has shape {x.shape}; its last axis must be {width_name}={width}")


def _check_immutable(option: str, value: Any) -> None:
    """A function may change: each use traces it anew, to see what it computes."""
    try:
        hash(None if callable(value) else value)
    except TypeError:
        raise TypeError(
            f"{option} must be a value that cannot change, such as a tuple in place of a list or "
            f"a number in place of an array; got {value!r}"
        ) from None
