"""How one model type describes its MoE block: its options, and what it calls its tensors.

Each tuple of names lists the spellings of one thing, since publishers differ, and transformers
saves a model under its publisher's names or its own. A full name is one of `LAYERS`, the layer's
number, one of `BLOCKS`, and a name in the block. One that starts with "../" lies beside the block.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from jax_megamoe.checkpoints.families.claims import check_claims
from jax_megamoe.checkpoints.families.settings import ModelConfig
from jax_megamoe.checkpoints.layouts import PER_EXPERT, Layout, fused, linears, stacks
from jax_megamoe.layers.moe import MoEConfig

_OPTIONS = [option.name for option in fields(MoEConfig)]
_NAMES = ("layers", "blocks", "tensors", "experts", "shared", "modules")

LAYERS = (
    *("model.layers.", "layers.", "backbone.layers.", "transformer.blocks.", "blocks."),
    *("model.language_model.layers.", "language_model.model.layers.", "language_model.layers."),
    *("model.llm.layers.", "model.decoder.layers.", "decoder.layers."),
    "language_model.model.blocks.",  # Kimi K2.5, as transformers saves it
    *("thinker.model.layers.", "thinker.model.language_model.layers."),
)
BLOCKS = ("mlp.", "block_sparse_moe.", "ffn.", "feed_forward.", "moe.", "mixer.")

# By their keys in the layer's state. Its `[in, out]` kernels are stored `[out, in]`.
TENSORS = {
    "router": (
        *("gate.weight", "router.weight", "router.layer.weight", "router.gate.weight"),
        *("gate.wg.weight", "router.classifier.weight", "router.proj.weight"),
    ),
    "router_bias": ("router.bias", "gate.bias", "router.layer.bias", "router.classifier.bias"),
    "choice_bias": (
        *("gate.e_score_correction_bias", "e_score_correction_bias"),
        *("router.e_score_correction_bias", "experts.e_score_correction_bias"),
        *("moe_statics.e_score_correction_bias", "gate.moe_statics.e_score_correction_bias"),
        *("expert_bias", "gate.expert_bias", "../moe.router.expert_bias"),
        *("gate.bias", "router.bias", "router_bias"),
    ),
    "hash_table": ("gate.tid2eid",),
    "router_norm": ("router.scale",),
    "expert_scale": ("router.per_expert_scale",),
    "global_scale": ("gate.global_scale",),
    "shared_router": ("shared_expert_gate.weight",),
    "to_latent": ("fc1_latent_proj.weight",),
    "to_latent_bias": ("fc1_latent_proj.bias",),
    "from_latent": ("fc2_latent_proj.weight",),
    "from_latent_bias": ("fc2_latent_proj.bias",),
    "output_bias": ("bias",),
}

EXPERTS = (*PER_EXPERT, stacks())
SHARED = (
    *linears("shared_experts."),
    *linears("shared_expert."),
    *linears("shared_mlp."),
    fused("shared_experts.", "gate_up_proj", "down_proj"),
)


@dataclass(frozen=True)
class Modules:
    """What transformers calls the routed experts in memory. PEFT's adapters go by these names.

    Attributes:
        block: the block's name in its layer.
        parameters: the stacks of gated experts, in the order in which their module has them.
        swapped: whether transformers stores those stacks as `[in, out]` without marking them so.
            PEFT then exchanges the roles of an adapter's two factors.
        layers: what comes before a layer's number in a text model.
        inner_layers: and in a multimodal one.
    """

    block: str = "mlp."
    parameters: Layout = field(default_factory=stacks)
    swapped: bool = False
    layers: str = "model.layers."
    inner_layers: str = "model.language_model.layers."


@dataclass(frozen=True)
class Family:
    """A block's options, and its tensors' names. Make one from another, with `but`.

    Attributes:
        options: options of `MoE`, each a constant, a `Key` or a `Derived`.
        defaults: values of keys that config.json may lack, where they are not the `Key`'s own.
        layers: what may come before a layer's number in a tensor's name.
        blocks: what the block may be called in its layer.
        tensors: for each entry of the state but the experts', its spellings in the block. One that
            starts with "../" lies beside the block, in its layer.
        experts: the layouts that the routed experts may be stored in. `layouts.separate` and
            `layouts.fused` make them, and take `stacked`, `transposed` and `interleaved`.
        shared: the layouts that the shared experts may be stored in.
        modules: what transformers calls the routed experts, and so PEFT their adapters.
    """

    options: Mapping[str, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    layers: tuple[str, ...] = LAYERS
    blocks: tuple[str, ...] = BLOCKS
    tensors: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: TENSORS)
    experts: tuple[Layout, ...] = EXPERTS
    shared: tuple[Layout, ...] = SHARED
    modules: Modules = field(default_factory=Modules)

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
