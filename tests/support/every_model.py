"""Every model type with experts in the installed transformers, each as a tiny random model.

A model is built without memory, and only one layer gets weights. So the sizes of its attention and
of its other towers need only pass the config's checks.
"""

import contextlib
import copy
import dataclasses
import functools
import pathlib
import re
import sys
from collections import defaultdict

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from transformers.models.auto import configuration_auto, modeling_auto  # noqa: E402

HIDDEN, VOCABULARY, LAYERS = 128, 24, 4  # the CPU kernel takes widths in multiples of 64
EXPERTS, TOP_K = 24, 3
_TASKS = [
    "_FOR_IMAGE_TEXT_TO_TEXT",
    "_FOR_MULTIMODAL_LM",
    "_FOR_CAUSAL_LM",
    "_FOR_TOKEN_CLASSIFICATION",
]
_TASKS += ["", "_FOR_BACKBONE"]
_ELSEWHERE = re.compile("vision|visual|audio|self_att")


def _each(keys, value):
    return dict.fromkeys(keys.split(), value)


# A config takes those that it has. Gate and up together are as wide as a token, and for some types
# so is one of them, so that no shape reveals a wrong transpose.
_SIZES = {
    **_each("hidden_size d_model", HIDDEN),
    **_each("num_hidden_layers n_layers num_layers", LAYERS),
    **_each("num_experts num_local_experts n_routed_experts moe_num_experts", EXPERTS),
    **_each("num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts", TOP_K),
    **_each("intermediate_size ffn_hidden_size", HIDDEN),
    **_each("moe_intermediate_size expert_ffn_hidden_size", HIDDEN // 2),
    **_each("shared_expert_intermediate_size shared_experts_intermediate_size", 192),
    **_each("moe_shared_expert_intermediate_size share_expert_dim", 192),
    **_each("num_attention_heads num_key_value_heads n_heads", 2),
    **_each("q_lora_rank kv_lora_rank o_lora_rank", 8),
    **_each("vocab_size", VOCABULARY),
    **_each("pad_token_id bos_token_id eos_token_id", 0),
    **_each("mamba_n_heads head_dim indexer_head_dim indexer_budget", 16),
    **_each("index_num_heads indexer_n_heads indexer_kv_heads indexer_compress_ratio", 1),
    "enable_moe_block": True,
    "enable_audio_output": False,
    "output_gate_type": "sigmoid",
}

# What a few types need besides: their defaults make no model, or their router ignores top-k.
_NEEDS = {
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "deepseek_ocr2": {"mlp_layer_types": ["sparse"] * LAYERS},
    "dots1": {"n_shared_experts": 0},
    "lfm2_moe": {"layer_types": ["conv"] * LAYERS},
    "phimoe": {"num_experts_per_tok": 2},
}

# For the keys that a block reads. A bool is negated, and of a tuple the first is taken that is not
# the default. The limits are low enough for a good share of the activations to be clamped.
_OTHER_VALUES = {
    **_each("hidden_act hidden_activation activation_function", ("gelu_pytorch_tanh", "silu")),
    **_each("routed_scaling_factor route_scale router_scaling_factor", 1.75),
    **_each("moe_routed_scaling_factor moe_router_scaling_factor", 1.75),
    **_each("n_shared_experts num_shared_experts moe_num_shared_experts", 3),
    **_each("swiglu_limit mlp_gate_softcap moe_router_logit_softcapping", 1.25),
    **_each("swiglu_limits expert_swiglu_limit_list", [0, 9.0, 9.0, 0.75]),
    **_each("swiglu_limits_shared share_expert_swiglu_limit_list", [0, 9.0, 9.0, 0.5]),
    **_each("router_jitter_noise input_jitter_noise moe_jitter_eps", 0.2),
    "scoring_func": ("sigmoid", "sqrtsoftplus"),
    "expert_selection_fn": "sigmoid",
    "mlp_hidden_act": "gelu",
    "ffn_act_fn": {"name": "relu"},
    "mlp_up_softcap": 0.75,
    "swiglu_alpha": 1.1,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "group_limited_greedy",
    "shared_intermediate_size": 192,
    "shared_expert_combination_strategy": "sum",
    "moe_normalize_expert_weights": None,
    "moe_latent_size": 64,
    "moe_norm_min": 1e-10,
    "zero_expert_num": 8,
    "rms_norm_eps": 0.25,
}


@functools.cache
def model_types():
    """The types whose model is defined beside a class of experts: whole models, not their parts."""
    with_experts = set()
    for path in (pathlib.Path(transformers.__file__).parent / "models").glob("*/modeling_*.py"):
        source = path.read_text(encoding="utf-8")
        if re.search(r"^class \w*(Experts|Moe|MoE|SparseMLP)\w*\(nn\.Module", source, re.M):
            with_experts |= set(re.findall(r"^class (\w+)", source, re.M))
    by_folder = defaultdict(list)
    for model_type in configuration_auto.CONFIG_MAPPING_NAMES:
        if _model_name(model_type) in with_experts:
            by_folder[configuration_auto.model_type_to_module_name(model_type)].append(model_type)

    def parts(model_type):
        return len(transformers.CONFIG_MAPPING[model_type].sub_configs)

    return sorted(f if f in types else max(types, key=parts) for f, types in by_folder.items())


def text_types():
    """The text models of multimodal types, which can be saved on their own."""
    return [
        name for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name.endswith("_text")
    ]


def _model_name(model_type):
    for task in _TASKS:
        if name := getattr(modeling_auto, f"MODEL{task}_MAPPING_NAMES").get(model_type):
            return name if isinstance(name, str) else name[0]
    return None


def defaults_of(config_class):
    """By every name that each key has."""
    fields = {field.name: field.default for field in dataclasses.fields(config_class)}
    for alias, name in config_class.attribute_map.items():
        if name in fields or alias in fields:
            fields[alias] = fields[name] = fields.get(name, fields.get(alias))
    return fields


def _arguments(config_class, values):
    """Those of `values` that a config has, for it and for the sections that lead to its experts."""
    fields = {field.name for field in dataclasses.fields(config_class)}
    same = {**config_class.attribute_map, **{v: k for k, v in config_class.attribute_map.items()}}
    arguments = {same[k]: v for k, v in values.items() if k not in fields and same.get(k) in fields}
    arguments |= {key: value for key, value in values.items() if key in fields}
    for name in {"thinker_config", "text_config", "ffn_config"} & set(config_class.sub_configs):
        section = config_class.sub_configs[name]
        if section is transformers.AutoConfig:
            section = type(getattr(config_class(), name))
        arguments[name] = section(**_arguments(section, values))
    for name in {"vision_config", "audio_config"} & set(config_class.sub_configs):
        tower = config_class.sub_configs[name]
        if tower is transformers.AutoConfig:
            tower = type(getattr(config_class(), name))
        sizes = {"depth": 1, **_each("text_hidden_size adapter_out_dim", HIDDEN)}
        if sizes := {key: size for key, size in sizes.items() if hasattr(tower, key)}:
            arguments[name] = sizes
    return copy.deepcopy(arguments)


@contextlib.contextmanager
def _recording(reads):
    """Notes, for each module, the keys that its methods read, and from which config."""
    original = transformers.PreTrainedConfig.__getattribute__

    def noted(config, key):
        frame = sys._getframe(1)
        if frame.f_code.co_name in ("__init__", "forward"):
            module = frame.f_locals.get("self")
            if isinstance(module, torch.nn.Module):
                reads[module][key] = config
        return original(config, key)

    transformers.PreTrainedConfig.__getattribute__ = noted
    try:
        yield
    finally:
        transformers.PreTrainedConfig.__getattribute__ = original


class TinyModel:
    """A model whose last layer with experts has random weights.

    Attributes:
        layer: that layer's number.
        values: what its config was given.
    """

    def __init__(self, model_type, **changes):
        self.model_type, self.values = model_type, _SIZES | _NEEDS.get(model_type, {}) | changes
        config_class = transformers.CONFIG_MAPPING[model_type]
        config = config_class(**_arguments(config_class, self.values))
        self._reads = defaultdict(dict)
        with torch.device("meta"), _recording(self._reads):
            self.model = getattr(transformers, _model_name(model_type))(config).eval()
        names = (name for name, _ in self.model.named_modules() if not _ELSEWHERE.search(name))
        routers = [name for name in names if re.search(r"\d\.(\w+\.)?(experts|router)$", name)]
        self._prefix, number = re.match(r"(.*\.(\d+))\.", routers[-1]).groups()
        self.layer, self._layer = int(number), self.model.get_submodule(self._prefix)
        self._block = self.model.get_submodule(routers[-1].rpartition(".")[0])

    def _parts(self):
        """The modules that make the block's result."""
        if self._block is self._layer:
            children = self._layer.named_children()
            return [m for name, m in children if re.search("mlp|router|experts|feedforward", name)]
        return [self._block, *filter(None, [getattr(self._layer, "shared_mlp", None)])]

    def keys_read(self):
        """The keys that the block has read, each with its value and its default."""
        keys = {}
        for module in (module for part in self._parts() for module in part.modules()):
            for key, config in self._reads[module].items():
                if key in (defaults := defaults_of(type(config))) and key not in config.sub_configs:
                    keys[key] = getattr(config, key), defaults[key]
        return keys

    def with_other_values(self):
        """The same, with every key that the block reads set to other than its default."""
        changes = {}
        for key, (_, default) in self.keys_read().items():
            if isinstance(default, bool):
                changes[key] = not default
            elif isinstance(value := _OTHER_VALUES.get(key), tuple):
                changes[key] = next(choice for choice in value if choice != default)
            elif key in _OTHER_VALUES:
                changes[key] = value
        return TinyModel(self.model_type, **self.values | changes)

    @functools.cached_property
    def _tensors(self):
        torch.manual_seed(0)
        for part in self._parts():
            part.to_empty(device="cpu").requires_grad_(False)
        tensors = {}
        for name, tensor in self._layer.state_dict(prefix=f"{self._prefix}.").items():
            if tensor.is_meta:  # outside the block, only the name matters
                if tensor.numel() > 1 << 14:
                    continue
                tensor = torch.zeros(tensor.shape)
            elif not tensor.is_floating_point():
                tensor.random_(0, EXPERTS)
            elif name.endswith("bias"):
                tensor.normal_(0, 0.1)
            elif tensor.ndim == 1:
                tensor.normal_(1, 0.2)
            else:
                tensor.normal_(0, 0.1)
            tensors[name] = tensor
        return tensors

    def save(self, folder, publishers_names=True):
        tensors = dict(self._tensors)
        self.model.save_pretrained(
            folder, state_dict=tensors, save_original_format=publishers_names
        )
        return folder

    def block_output(self, x, token_ids):
        assert self._tensors
        x = torch.tensor(x)
        with _recording(self._reads):
            if self._block is self._layer:
                return self._added_to_residual(x).numpy()
            hashed = [torch.tensor(token_ids)] if getattr(self._block, "is_hash", False) else []
            y = self._block(x, *hashed)
            y = (y[0] if isinstance(y, tuple) else y).reshape(x.shape)
            return sum((shared(x) for shared in self._parts()[1:]), y).numpy()

    def _added_to_residual(self, x):
        """For experts that lie in the layer itself: it runs, with an attention that adds 0."""
        layer, added = self._layer, []
        layer.self_attn.forward = lambda *args, **kwargs: (torch.zeros_like(x), None)
        layer.input_layernorm.forward = layer.post_attention_layernorm.forward = lambda x: x
        layer.hidden_size_per_layer_input, layer.layer_scalar = 0, torch.ones(1)
        layer.post_feedforward_layernorm.register_forward_hook(lambda *call: added.append(call[2]))
        layer(x)
        return added[0]
