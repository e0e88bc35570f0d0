"""What checkpoints call a block's tensors.

Each tuple lists the spellings of one thing, since publishers differ, and transformers saves a model
under its publisher's names or its own. A full name is one of `LAYERS`, the layer's number, one of
`BLOCKS`, and a name in the block. One that starts with "../" lies beside the block, in the layer.
"""

from dataclasses import dataclass, field

from jax_megamoe.checkpoints.layouts import PER_EXPERT, Layout, fused, linears, stacks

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
        swapped: PEFT takes their outputs for inputs, as they are `[in, out]` and do not say so.
        layers: what comes before a layer's number in a text model.
        inner_layers: and in a multimodal one.
    """

    block: str = "mlp."
    parameters: Layout = field(default_factory=stacks)
    swapped: bool = False
    layers: str = "model.layers."
    inner_layers: str = "model.language_model.layers."
