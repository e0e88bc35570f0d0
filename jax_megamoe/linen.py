"""Layers for `flax.linen`. Needs `jax_megamoe[flax]`."""

import copy
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

from flax import errors
from flax import linen as nn
from flax.core import FrozenDict, freeze
from jax import Array
from jax.typing import ArrayLike

from jax_megamoe.layers.base import LayerConfig
from jax_megamoe.layers.interception import check_not_intercepted
from jax_megamoe.layers.linear import LinearConfig, apply_linear
from jax_megamoe.layers.moe import MoEConfig, Routing, apply_moe
from jax_megamoe.layers.moe.moving import placed_again
from jax_megamoe.layers.moe.places import PLACED
from jax_megamoe.layers.moe.updating import updated_moe
from jax_megamoe.layers.state import Arrays, Weight
from jax_megamoe.layers.updating import updated

if TYPE_CHECKING:
    from jax_megamoe.checkpoints import Checkpoint

__all__ = ["CONSTANTS", "MoE", "Routing", "RowParallelLinear"]

CONSTANTS = "constants"
"""The collection that is saved but not trained: quantised matrices, choice bias, hash table."""

Config = TypeVar("Config", bound=LayerConfig)
Path: TypeAlias = str | os.PathLike
Source: TypeAlias = "Path | Checkpoint"
Layers: TypeAlias = int | Sequence[int]


def _options_of(kind: type[LayerConfig]) -> type:
    """A base with a config's fields. The config cannot be one: a module is no frozen dataclass."""
    fields = [(field.name, field.type, copy.copy(field)) for field in dataclasses.fields(kind)]
    methods = {"__deepcopy__": kind.__deepcopy__}
    return dataclasses.make_dataclass(kind.__name__, fields, namespace=methods)


class _Layer(nn.Module):
    @nn.nowrap
    def update_from(self, variables: Mapping, source: Self, source_variables: Mapping) -> Mapping:
        """`variables` with the source's weights, as in `jax_megamoe.nnx.MoE.update_from`."""
        kind = MoE if isinstance(self, MoE) else RowParallelLinear
        if not isinstance(source, kind):
            raise TypeError(f"source must be a {kind.__name__}; got {type(source).__name__}")
        config, arrays = _config_and_state(self, variables)
        update: Any = updated_moe if kind is MoE else updated
        arrays = update(config, arrays, *_config_and_state(source, source_variables))
        return _with_state(variables, config, config, arrays)


class MoE(_Layer, _options_of(MoEConfig)):  # type: ignore[misc]
    """A mixture-of-experts block: router, routed experts and shared experts.

    It takes the arguments and options of `jax_megamoe.nnx.MoE`, except `rngs`. Its `activation` may
    not be a linen module. To train an activation's parameter, declare it in the parent module, and
    pass `jax.tree_util.Partial(function, parameter)`.

    Example:
        >>> block, x = MoE(128, 256, 8, 2, quantize=True), jnp.ones((3, 5, 128))
        >>> block.apply(block.init(jax.random.key(0), x), x).shape
        (3, 5, 128)
    """

    @classmethod
    def from_pretrained(
        cls,
        repo_or_folder: Source,
        layer: Layers,
        *,
        quantize: bool | str = "stored",
        dtype: Any = None,
        model_type: str | None = None,
        name: str | None = None,
        **options: Any,
    ) -> tuple[Self, dict[str, Any]]:
        """One layer's block, or a stack of several, from a Hugging Face checkpoint.

        It comes with its variables. `checkpoints.load_moe` has the details.

        Example:
            >>> block, variables = MoE.from_pretrained("Qwen/Qwen3-30B-A3B", 5)
            >>> y = block.apply(variables, x)
        """
        from jax_megamoe.checkpoints import load_moe  # an extra of its own

        config, arrays = load_moe(
            repo_or_folder, layer, quantize=quantize, dtype=dtype, model_type=model_type, **options
        )
        variables: dict[str, Any] = {}
        for weight in config.weights():
            variables.setdefault(_collection(weight), {}).update(_box(config, weight, arrays))
        return cls(**vars(config), name=name), variables

    @nn.nowrap
    def save_pretrained(
        self, variables: Mapping, folder: Path, source: Source, layer: Layers, **options: Any
    ) -> None:
        """Writes a copy of `source` with this block in it, as `checkpoints.save_moe` does."""
        from jax_megamoe.checkpoints import save_moe

        save_moe(folder, *_config_and_state(self, variables), source, layer, **options)

    @nn.nowrap
    def save_adapters(
        self, variables: Mapping, path: Path, source: Source, layer: Layers, **options: Any
    ) -> None:
        """Writes a PEFT folder, for `from_pretrained(source, layer, adapters=path)`."""
        from jax_megamoe.checkpoints import save_adapters

        save_adapters(path, *_config_and_state(self, variables), source, layer, **options)

    @nn.nowrap
    def place(self, variables: Mapping, placement: ArrayLike | None) -> tuple[Self, Mapping]:
        """The block and its variables with the experts moved, as in `jax_megamoe.nnx.MoE.place`.

        The block differs only in `num_places`, which is the placement's length.

        Example:
            >>> block, x = MoE(128, 64, 4, 2), jnp.ones((3, 128))
            >>> block, variables = block.place(block.init(jax.random.key(0), x), [3, 0, 1, 2, 3])
            >>> block.num_places
            5
        """
        old, arrays = _config_and_state(self, variables)
        new, arrays = placed_again(old, arrays, placement)
        return self.clone(num_places=new.num_places), _with_state(variables, old, new, arrays)

    @nn.compact
    def __call__(
        self,
        x: Array,
        token_ids: Array | None = None,
        return_routing: bool = False,
        *,
        layer: Any = None,
        mask: Array | None = None,
        topk_ids: Array | None = None,
    ) -> Any:
        """`[..., hidden]` to the same shape, as in `jax_megamoe.nnx.MoE.__call__`."""
        config, arrays = _config_and_arrays(self, MoEConfig)
        y, routing = apply_moe(
            config, arrays, x, token_ids, layer=layer, mask=mask, topk_ids=topk_ids
        )
        return (y, routing) if return_routing else y


class RowParallelLinear(_Layer, _options_of(LinearConfig)):  # type: ignore[misc]
    """`nn.Dense` with its input features split between ranks, fused with the sum over them.

    It takes the arguments and options of `jax_megamoe.nnx.RowParallelLinear`, except `rngs` and the
    metadata.

    Example:
        >>> layer, x = RowParallelLinear(512, 128, mesh=mesh, axis_name="tp"), jnp.ones((3, 512))
        >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
        (3, 128)
    """

    @nn.compact
    def __call__(self, x: Array, *, residual: Array | None = None) -> Array:
        """`[..., in_features]` to `[..., out_features]`, plus a `residual` of that shape."""
        return apply_linear(*_config_and_arrays(self, LinearConfig), x, residual)


def _config_of(module: nn.Module, kind: type[Config]) -> Config:
    return kind(**{field.name: getattr(module, field.name) for field in dataclasses.fields(kind)})


def _config_and_state(module: _Layer, variables: Mapping[str, Any]) -> tuple[Any, Arrays]:
    config = _config_of(module, MoEConfig if isinstance(module, MoE) else LinearConfig)
    held = {**variables.get("params", {}), **variables.get(CONSTANTS, {})}
    config.check_keys(held)
    if missing := [key for key in config.specs() if key not in held]:
        raise ValueError(f"variables must be all of this block's own; they lack {missing}")
    return config, {key: _unbox(held[key])[0] for key in config.specs()}


def _with_state(
    variables: Mapping, old: LayerConfig, config: LayerConfig, arrays: Arrays
) -> Mapping:
    """`variables` with these arrays in place of those of `old`, boxed as those are."""
    new = {name: dict(collection) for name, collection in variables.items()}
    boxes = {}
    for weight in old.weights():
        for key in weight.keys:
            boxes[key.removeprefix(PLACED)] = _unbox(new[_collection(weight)].pop(key))[1]
    for weight in config.weights():
        for key, fresh in _box(config, weight, arrays).items():
            box = boxes.get(
                key.removeprefix(PLACED), _unbox(fresh)[1] if any(boxes.values()) else None
            )
            entry = box.replace_boxed(arrays[key]) if box else arrays[key]
            new.setdefault(_collection(weight), {})[key] = entry
    new = {name: collection for name, collection in new.items() if collection}
    return freeze(new) if isinstance(variables, FrozenDict) else new


def _config_and_arrays(module: nn.Module, kind: type[Config]) -> tuple[Config, Arrays]:
    config = _config_of(module, kind)
    config.check()
    for name, value in vars(config).items():
        if isinstance(value, nn.Module):
            raise TypeError(
                f"{name} cannot be a linen Module. To train its parameters, declare them in the "
                "parent, and pass jax.tree_util.Partial(function, parameter)."
            )
    config.check_keys({key for held in module.variables.values() for key in held})
    arrays: Arrays = {}
    for weight in config.weights():
        arrays |= _declare(module, config, weight)
    check_not_intercepted(arrays, errors.JaxTransformError)
    if module.is_initializing() and config.mesh is None:
        config = config.as_seen_here()  # `init` may be outside the caller's shard_map
    return config, arrays


def _declare(module: nn.Module, config: LayerConfig, weight: Weight) -> Arrays:
    """A weight's arrays, drawn if they are new. `Module.param` would refuse one rank's part."""
    collection, fresh = _collection(weight), {}
    new = not module.has_variable(collection, weight.keys[0])
    if new and module.is_mutable_collection(collection):
        arrays = config.draw(weight, module.make_rng("params"), _unbox)
        fresh = _box(config, weight, arrays, weight.annotation(_unbox))
    # A layer that is split between ranks has no use for the constraint that unboxing applies.
    variables = {
        key: module.variable(collection, key, fresh.get, key, unbox=not config.state_axes).value
        for key in weight.keys
    }
    return {key: _unbox(value)[0] for key, value in variables.items()}


def _collection(weight: Weight) -> str:
    return "params" if weight.trainable else CONSTANTS


def _box(config: LayerConfig, weight: Weight, arrays: Arrays, annotation: Any = None) -> dict:
    def box(array: Array, names: tuple) -> Any:
        if annotation is not None:
            return annotation.replace_boxed(array)
        return nn.Partitioned(array, names, config.mesh) if config.state_axes else array

    return {key: box(arrays[key], tuple(spec)) for key, spec in weight.specs.items()}


def _unbox(value: Any) -> tuple[Array, Any]:
    if isinstance(value, nn.Partitioned):
        return value.value, value
    return nn.meta.unbox(value), None
