"""Keys that change the block in some publishers' code, and so may never be ignored.

A family reads what transformers reads. Where config.json has one of these besides, and it says
something else, the two codes disagree about the model, and only the user can say which is right.
"""

from collections.abc import Container
from typing import Any

from jax_megamoe import SwiGLU
from jax_megamoe.checkpoints.families.settings import Derived, Key, ModelConfig
from jax_megamoe.layers.moe import MoEConfig

SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
_BIASED = {"noaux_tc": True, "greedy": False, "group_limited_greedy": False}


def _each(option: str, spellings: str, **meaning: Any) -> list[tuple[str, str, Any]]:
    return [(option, name, Key(name, default=None, **meaning)) for name in spellings.split()]


def _unless_zero(option: str, name: str, meaning: Any = lambda value: value) -> tuple:
    return option, name, Derived(lambda v: meaning(v) if v else None, Key(name, default=None))


# An option, a key, and the value that the key asks of the option, or None.
_CLAIMS = [
    *_each("score", "scoring_func score_func score_function expert_selection_fn", values=SCORES),
    *_each("score", "moe_router_activation moe_router_activation_func moe_gate_act", values=SCORES),
    *_each("score", "moe_router_use_sigmoid", values={True: "sigmoid", False: "softmax"}),
    *_each("renormalize", "norm_topk_prob moe_renormalize route_norm norm_expert_weight"),
    *_each("scale", "routed_scaling_factor moe_routed_scaling_factor route_scale"),
    *_each("scale", "router_scaling_factor moe_router_scaling_factor"),
    _unless_zero("num_groups", "n_group"),
    _unless_zero("num_groups", "num_expert_group"),
    _unless_zero("num_groups", "num_expert_groups"),
    *_each("use_choice_bias", "topk_method", values=_BIASED),
    *_each("use_choice_bias", "use_routing_bias use_expert_bias use_moe_router_bias"),
    *_each("use_choice_bias", "moe_router_enable_expert_bias moe_use_aux_free"),
    *_each("use_router_bias", "router_bias"),
    *_each("weigh_inputs", "moe_apply_router_weight_on_input score_before_experts"),
    _unless_zero("logit_cap", "moe_router_logit_softcapping"),
    _unless_zero("identity_experts", "zero_expert_num"),
    _unless_zero("latent", "moe_latent_size"),
    _unless_zero("latent", "routed_expert_hidden_size"),
    _unless_zero("activation", "swiglu_limit", SwiGLU),
    _unless_zero("activation", "swiglu_limits", SwiGLU),
    _unless_zero("activation", "expert_swiglu_limit_list", SwiGLU),
]


def check_claims(config: ModelConfig, block: MoEConfig, settled: Container[str]) -> None:
    """Raises if a key that the family has not read contradicts an option that is not `settled`."""
    for option, name, setting in _CLAIMS:
        if option in settled or name in config.used or name not in config.entries:
            continue
        actual = getattr(block, option)
        way_out = f"this model type has {option}={actual!r}. Pass {option}= to say which is right"
        try:
            claimed = config.read(setting)
        except ValueError as error:
            raise ValueError(f"{error}; {way_out}") from error
        if claimed is not None and claimed != actual:
            raise config.error(f"has {name} {config.used[name]!r}, but {way_out}")
