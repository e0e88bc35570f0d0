"""The keys that many families read, and the few blocks that all of them vary."""

from operator import mul
from typing import Any

from jax_megamoe.checkpoints.families import activations
from jax_megamoe.checkpoints.families.family import Family
from jax_megamoe.checkpoints.families.settings import Derived, Key

HIDDEN = Key("hidden_size", "d_model")
WIDTH = Key("intermediate_size")
MOE_WIDTH = Key("moe_intermediate_size")
NUM_EXPERTS = Key("n_routed_experts", "moe_num_experts", "num_local_experts", "num_experts")
TOP_K = Key(
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token"),
    *("moe_topk", "moe_top_k", "moe_k", "top_k_experts"),
)
NUM_SHARED = Key(
    "n_shared_experts", "num_shared_experts", "moe_num_shared_experts", default=1, null=0
)
SHARED_WIDTH = Key("shared_expert_intermediate_size")
RENORMALIZE = Key("norm_topk_prob", "moe_renormalize", default=True, null=False)
SCALE = Key("routed_scaling_factor", default=1.0, null=1.0)
NUM_GROUPS = Derived(lambda n: n or 1, Key("n_group", "num_expert_group", default=1, null=1))
TOP_GROUPS = Key("topk_group", default=1, null=None)
MLP_BIAS = Key("mlp_bias", default=False)
LIMIT = Key("swiglu_limit", default=10.0, null=None)
NORM_EPS = Key("rms_norm_eps", default=1e-6)


def function(name: str, default: str = "silu") -> Key:
    """A key that names an activation function."""
    return Key(name, default=default, values=activations.NAMES)


HIDDEN_ACT = function("hidden_act")


def glu(function: Any = HIDDEN_ACT, limit: Any = None, cap_after: bool = False) -> Derived:
    return Derived(activations.gated, function, limit, cap_after)


def side_by_side(width: Any, count: Any = NUM_SHARED) -> Derived:
    """The width of shared experts that are stored as one."""
    return Derived(mul, width, count)


OFFSET_SWIGLU = Derived(
    activations.offset_swiglu,
    Key("swiglu_limit", default=7.0, null=None),
    Key("swiglu_alpha", default=1.702),
)

MIXTRAL = Family(
    dict(hidden=HIDDEN, intermediate=WIDTH, num_experts=NUM_EXPERTS, top_k=TOP_K, activation=glu())
).but(renormalize=True)
"""A renormalised softmax, and no shared expert."""

QWEN3 = MIXTRAL.but(intermediate=MOE_WIDTH, renormalize=RENORMALIZE)
"""The same, with renormalising as a choice."""

QWEN2 = QWEN3.but(
    shared_intermediate=SHARED_WIDTH,
    shared_weighting=Derived(lambda width: "sigmoid" if width else None, SHARED_WIDTH),
)
"""With a shared expert that each token weighs."""

SIGMOID = MIXTRAL.but(intermediate=MOE_WIDTH, score="sigmoid", use_choice_bias=True)
"""Renormalised sigmoids, balanced by a choice bias."""

DEEPSEEK_V3 = SIGMOID.but(
    renormalize=RENORMALIZE,
    scale=SCALE,
    num_groups=NUM_GROUPS,
    top_groups=TOP_GROUPS,
    shared_intermediate=side_by_side(MOE_WIDTH),
)
"""With groups of experts, a scale and shared experts."""
