"""How one model type describes its MoE block."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from jax_megamoe.checkpoints.families import names
from jax_megamoe.checkpoints.families.claims import check_claims
from jax_megamoe.checkpoints.families.settings import ModelConfig
from jax_megamoe.checkpoints.layouts import Layout
from jax_megamoe.layers.moe import MoEConfig

_OPTIONS = [option.name for option in fields(MoEConfig)]
_NAMES = ("layers", "blocks", "tensors", "experts", "shared", "modules")


@dataclass(frozen=True)
class Family:
    """A block's options, and its tensors' names. Make one from another, with `but`.

    Attributes:
        options: `MoEConfig`'s keywords, each a constant, a `Key` or `Derived`.
        defaults: values of keys that config.json may lack, where they are not the `Key`'s own.
        layers: what may come before a layer's number in a tensor's name.
        blocks: what the block may be called in its layer.
        tensors: for each entry of the state but the experts', its spellings in the block.
        experts, shared: the layouts that the routed and the shared experts may be stored in.
        modules: what transformers calls the routed experts, and so PEFT their adapters.
    """

    options: Mapping[str, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    layers: tuple[str, ...] = names.LAYERS
    blocks: tuple[str, ...] = names.BLOCKS
    tensors: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: names.TENSORS)
    experts: tuple[Layout, ...] = names.EXPERTS
    shared: tuple[Layout, ...] = names.SHARED
    modules: names.Modules = field(default_factory=names.Modules)

    def __post_init__(self) -> None:
        if unknown := [name for name in self.options if name not in _OPTIONS]:
            raise TypeError(f"{unknown[0]!r} is no option of MoE, nor one of {', '.join(_NAMES)}")
        for key, spellings in dict(self.tensors, layers=self.layers, blocks=self.blocks).items():
            if isinstance(spellings, str):
                raise TypeError(f"{key} needs a tuple of spellings, such as ({spellings!r},)")
        for key in ("experts", "shared"):
            if not all(isinstance(layout, tuple) for layout in getattr(self, key)):
                raise TypeError(f"{key} needs a tuple of layouts, such as (layouts.fused(...),)")

    def but(self, **changes: Any) -> Self:
        """This family with other options or names. `tensors` replaces only the entries given."""
        changed = {name: changes.pop(name) for name in _NAMES if name in changes}
        changed["tensors"] = {**self.tensors, **changed.get("tensors", {})}
        return replace(self, options={**self.options, **changes}, **changed)

    def defaulting(self, **defaults: Any) -> Self:
        """This family with other values for these keys, where config.json lacks them."""
        return replace(self, defaults={**self.defaults, **defaults})

    def describe(self, json: Mapping[str, Any], source: str, layer: int, **given: Any) -> MoEConfig:
        """The block that a config.json describes. Options that are `given` override it."""
        config = ModelConfig(json, source, layer, self.defaults)
        read = {name: config.read(how) for name, how in self.options.items() if name not in given}
        block = MoEConfig(**read | given)
        check_claims(config, block, settled=given)
        return block
