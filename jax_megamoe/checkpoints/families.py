"""Model families as data: what their configs call our options, and their files our tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jax_megamoe import GeGLU, SwiGLU

_REQUIRED = object()


class Key:
    """An entry of config.json: each spelling in use, and transformers' value where it is absent."""

    def __init__(self, *spellings: str, default: Any = _REQUIRED) -> None:
        self.spellings, self.default = spellings, default
        self.optional = default is not _REQUIRED

    def read(self, config: Mapping[str, Any], source: str) -> Any:
        for spelling in self.spellings:
            # null is a value only for an option: it switches that off.
            if config.get(spelling) is not None or (spelling in config and self.optional):
                return config[spelling]
        if not self.optional:
            raise ValueError(f"config.json of {source} lacks {' or '.join(self.spellings)}")
        return self.default


@dataclass(frozen=True)
class Family:
    """How one `model_type` describes its MoE block.

    Attributes:
        options: `MoEConfig`'s keywords, each a constant or a `Key`.
        swiglu: `SwiGLU`'s keywords, likewise.
        hidden_act: names the activation.
        num_shared: the shared experts are stored side by side, as one wide expert.
        interleaved: stacked float experts are `[E, in, out]`, and gate and up alternate in `out`.
    """

    options: Mapping[str, Any]
    swiglu: Mapping[str, Any] = field(default_factory=dict)
    hidden_act: Any = Key("hidden_act", default="silu")  # noqa: RUF009
    num_shared: Any = 0
    interleaved: bool = False


_SIZES = {
    "hidden": Key("hidden_size"),
    "intermediate": Key("intermediate_size"),
    "num_experts": Key("n_routed_experts", "num_local_experts", "num_experts"),
    "top_k": Key("num_experts_per_tok", "experts_per_token"),
}

FAMILIES = {
    "granitemoe": Family(_SIZES),
    "mixtral": Family(_SIZES),
    "qwen3_moe": Family(
        _SIZES
        | {
            "intermediate": Key("moe_intermediate_size"),
            "renormalize": Key("norm_topk_prob", default=False),
        }
    ),
    "gpt_oss": Family(
        _SIZES | {"use_bias": True, "use_router_bias": True},
        swiglu={
            "limit": Key("swiglu_limit", default=7.0),
            "alpha": Key("swiglu_alpha", default=1.702),
            "up_offset": 1.0,
        },
        hidden_act="silu",
        interleaved=True,
    ),
    "deepseek_v3": Family(
        _SIZES
        | {
            "intermediate": Key("moe_intermediate_size"),
            "score": "sigmoid",
            "renormalize": Key("norm_topk_prob", default=True),
            "scale": Key("routed_scaling_factor", default=2.5),
            "num_groups": Key("n_group", default=8),
            "top_groups": Key("topk_group", default=4),
            "use_choice_bias": True,
        },
        num_shared=Key("n_shared_experts", default=1),
    ),
    "deepseek_v4": Family(
        _SIZES
        | {
            "intermediate": Key("moe_intermediate_size", "intermediate_size"),
            "score": Key("scoring_func", default="sqrtsoftplus"),
            "scale": Key("routed_scaling_factor", default=1.5),
            "use_choice_bias": True,
            "use_shared_bias": Key("mlp_bias", default=False),
        },
        swiglu={"limit": Key("swiglu_limit", default=10.0)},
        num_shared=1,
    ),
}

# Tensor names. Each tuple lists the spellings of one thing, since transformers saves a model under
# its publisher's names or under its own.
MODEL_PREFIXES = ("model.", "", "language_model.model.", "model.language_model.")
BLOCKS = ("mlp", "block_sparse_moe", "ffn")
ROUTERS = ("gate", "router", "router.layer")
CHOICE_BIASES = ("e_score_correction_bias", "bias")
HASH_TABLE = "tid2eid"

_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
_SILU = ("silu", "swish")
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh", "gelu_accurate")


def describe(config: Mapping[str, Any], source: str) -> tuple[Family, dict[str, Any]]:
    """The family of a config.json, and the `MoEConfig` keywords that it gives."""
    config = {**config, **(config.get("text_config") or {})}
    if (family := FAMILIES.get(config.get("model_type", ""))) is None:
        raise ValueError(
            f"config.json of {source} has model_type {config.get('model_type')!r}; "
            f"the known families are {', '.join(FAMILIES)}"
        )

    def read(value: Any) -> Any:
        return value.read(config, source) if isinstance(value, Key) else value

    options = {name: read(value) for name, value in family.options.items()}
    if (score := options.get("score", "softmax")) not in _SCORES:
        raise ValueError(
            f"config.json of {source} has scoring_func {score!r}; "
            f"the supported ones are {', '.join(_SCORES)}"
        )
    swiglu = {name: read(value) for name, value in family.swiglu.items()}
    return family, options | {
        "score": _SCORES[score],
        "renormalize": bool(options.get("renormalize", True)),
        "num_groups": options.get("num_groups") or 1,
        "shared_intermediate": options["intermediate"] * (read(family.num_shared) or 0),
        "activation": _activation(read(family.hidden_act), swiglu, source),
    }


def _activation(name: str, swiglu: dict[str, Any], source: str) -> Any:
    if name in _SILU:
        return SwiGLU(**swiglu)
    if name in _TANH_GELU and not swiglu:
        return GeGLU()
    raise ValueError(
        f"config.json of {source} has hidden_act {name!r}; this family supports "
        + ", ".join(_SILU if swiglu else _SILU + _TANH_GELU)
    )
