"""No key or tensor that changes a block is ignored, and a user can say what the block is."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from support import every_model
from support import tiny_models as tiny
from support.every_model import TinyModel
from support.tolerance import assert_tokens_close

import jax_megamoe as mm
from jax_megamoe import linen
from jax_megamoe.checkpoints import FAMILIES, Derived, Key, layouts, load_moe, register_family
from jax_megamoe.checkpoints.families import find_family
from jax_megamoe.nnx import MoE

pytestmark = pytest.mark.usefixtures("quick_compilation")

FLOAT32 = (1e-4, 1e-4)
LAYER = every_model.LAYERS - 1
X = np.random.default_rng(0).standard_normal((32, every_model.HIDDEN), np.float32)
SIZES = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 64),
    **dict.fromkeys(["shared_expert_intermediate_size", "share_expert_dim"], 32),
    **{"expert_ffn_hidden_size": 64, "num_experts": 64, "num_experts_per_tok": 2},
}


def describe(model_type, keys, layer=1, **options):
    config = SIZES | {"model_type": model_type} | keys
    return find_family(config, "it").describe(config, "it", layer, **options)


def assert_matches(block, model):
    assert_tokens_close(block(X), model.block_output(X[None], None)[0], FLOAT32)


def edit_tensors(folder, change):
    tiny.write_tensors(folder, dict(change(*item) for item in tiny.read_tensors(folder).items()))


@pytest.fixture
def own_families():
    before = dict(FAMILIES)
    yield
    FAMILIES.clear()
    FAMILIES.update(before)


@pytest.mark.parametrize(
    ("model_type", "key", "value", "settled"),
    [
        ("deepseek_v3", "scoring_func", "softmax", {"score": "softmax"}),
        ("deepseek_v3", "scoring_func", "tanh", {"score": "sigmoid"}),
        ("deepseek_v3", "topk_method", "greedy", {"use_choice_bias": False}),
        ("deepseek_v3", "swiglu_limit", 7, {"activation": mm.SwiGLU(7)}),
        ("deepseek_v2", "norm_topk_prob", True, {"renormalize": True}),
        ("deepseek_v4", "norm_topk_prob", False, {"renormalize": False}),
        ("kimi_linear", "moe_router_activation_func", "softmax", {"score": "softmax"}),
        ("kimi_linear", "routed_expert_hidden_size", 32, {"latent": 32}),
        ("minimax_m2", "use_routing_bias", False, {"use_choice_bias": False}),
        ("afmoe", "route_norm", False, {"renormalize": False}),
        ("step3p5", "norm_expert_weight", False, {"renormalize": False}),
        ("laguna", "moe_apply_router_weight_on_input", True, {"weigh_inputs": True}),
        ("longcat_flash", "router_bias", True, {"use_router_bias": True}),
        ("qwen3_moe", "routed_scaling_factor", 2.0, {"scale": 2.0}),
        ("mixtral", "n_group", 4, {"num_groups": 4}),
    ],
)
def test_a_key_that_contradicts_the_family_is_refused_until_settled(
    model_type, key, value, settled
):
    ((option, choice),) = settled.items()
    with pytest.raises(ValueError, match=f"has {key} {value!r}.*Pass {option}="):
        describe(model_type, {key: value})
    assert getattr(describe(model_type, {key: value}, **settled), option) == choice


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("kimi_k2", {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "swiglu_limit": 0}),
        ("deepseek_v2", {"scoring_func": "softmax", "norm_topk_prob": False, "n_group": 8}),
        ("minimax_m3_vl", {"hidden_act": "swigluoai", "use_routing_bias": True}),
        ("step3p5", {"moe_router_activation": "sigmoid", "swiglu_limits": [7.0, 0.0]}),
        ("mimo_v2_flash", {"routed_scaling_factor": None, "n_shared_experts": None}),
    ],
)
def test_publishers_keys_that_agree_change_nothing(model_type, keys):
    assert describe(model_type, keys) == describe(model_type, {})


@pytest.mark.parametrize(
    ("model_type", "keys", "message"),
    [
        ("phimoe", {"num_experts_per_tok": 3}, "num_experts_per_tok 3; the supported values are 2"),
        ("ernie4_5_moe", {"moe_norm_min": 0.5}, "moe_norm_min 0.5: .* below 1e-9"),
        ("inkling", {"shared_expert_sink": False}, "shared_expert_sink False"),
        ("longcat_flash", {"zero_expert_type": "copy"}, "zero_expert_type 'copy'"),
        ("deepseek_v4", {"swiglu_limit": -1}, "swiglu_limit -1: .* above 0"),
        ("deepseek_v4", {"scoring_func": "relu"}, "scoring_func 'relu'; the supported"),
        ("deepseek_v3", {"norm_topk_prob": "no"}, "norm_topk_prob 'no'; it should be like True"),
        ("step3p5", {"swiglu_limits": [0]}, "swiglu_limits for 1 layers, so none for layer 1"),
        (
            "gemma4",
            {"use_double_wide_mlp": True, "num_kv_shared_layers": 1},
            "use_double_wide_mlp True.*pass shared_intermediate=",
        ),
    ],
)
def test_a_value_that_cannot_be_honoured_is_named(model_type, keys, message):
    with pytest.raises(ValueError, match=f"config.json of it has .*{message}"):
        describe(model_type, keys)


@pytest.mark.parametrize("off", [0, 0.0, None])
def test_a_limit_of_zero_is_no_clamp_in_any_family(off):
    usual = {name: describe(name, {}) for name in ("deepseek_v4", "glm5_next", "hy_v4", "gpt_oss")}
    for name, block in usual.items():
        unclamped = mm.SwiGLU(None, block.activation.alpha, block.activation.up_offset)
        assert (
            block.activation.limit and describe(name, {"swiglu_limit": off}).activation == unclamped
        )
    assert describe("step3p5", {"swiglu_limits": [7, off]}).activation == mm.SwiGLU()


def test_a_layer_takes_its_own_values():
    keys = {"num_experts_per_tok": [1, 2, 3], "per_layer_config": {"02": {"num_experts": 16}}}
    blocks = [describe("hunyuan_v1_moe", keys, layer) for layer in range(3)]
    assert [(block.top_k, block.num_experts) for block in blocks] == [(1, 64), (2, 64), (3, 16)]


def test_qwen_may_have_no_shared_expert():
    block = describe("qwen2_moe", {"shared_expert_intermediate_size": 0})
    assert block == describe("qwen3_moe", {})


def test_inklings_publisher_calls_the_experts_width_otherwise():
    block = describe("inkling", {"intermediate_size": 48, "dense_intermediate_size": 96})
    assert (block.intermediate, block.shared_intermediate) == (48, 48)


@pytest.mark.parametrize(
    ("model_type", "tensor", "key"),
    [
        ("deepseek_v3", "mlp.gate.weight", "router"),
        ("gpt_oss", "mlp.router.bias", "router_bias"),
        ("qwen2_moe", "mlp.shared_expert_gate.weight", "shared_router"),
        ("gemma4", "router.per_expert_scale", "expert_scale"),
    ],
)
def test_a_router_keeps_the_precision_that_it_is_stored_in(tmp_path, model_type, tensor, key):
    TinyModel(model_type).save(tmp_path)
    edit_tensors(tmp_path, lambda name, t: (name, t if name.endswith(tensor) else t.bfloat16()))
    (stored,) = (t for name, t in tiny.read_tensors(tmp_path).items() if name.endswith(tensor))
    _, arrays = load_moe(tmp_path, LAYER, quantize=False, dtype=jnp.bfloat16)
    np.testing.assert_array_equal(arrays[key].T, stored)
    assert arrays["up"].dtype == jnp.bfloat16
    _, arrays = load_moe(tmp_path, LAYER, dtype=jnp.bfloat16, router_dtype=jnp.bfloat16)
    assert arrays[key].dtype == jnp.bfloat16


def test_bfloat16_sends_no_token_to_other_experts(tmp_path):
    TinyModel("deepseek_v3").save(tmp_path)
    x = np.random.default_rng(0).standard_normal((4096, every_model.HIDDEN)).astype(jnp.bfloat16)
    wide = MoE.from_pretrained(tmp_path, LAYER, quantize=False)
    narrow, variables = linen.MoE.from_pretrained(tmp_path, LAYER, dtype=jnp.bfloat16)
    y, routing = narrow.apply(variables, x, return_routing=True)
    np.testing.assert_array_equal(routing.topk_ids, wide(x, return_routing=True)[1].topk_ids)
    assert y.dtype == jnp.bfloat16


def test_a_shared_expert_beside_the_block_is_read_or_named(tmp_path):
    model = TinyModel("granitemoeshared", shared_intermediate_size=192)
    tiny.edit_config(model.save(tmp_path), lambda config: config.update(model_type="granitemoe"))
    assert_matches(MoE.from_pretrained(tmp_path, LAYER, quantize=False), model)
    tiny.edit_config(tmp_path, lambda config: config.pop("shared_intermediate_size"))
    with pytest.warns(UserWarning, match=r"does not use.*layers\.3\.shared_mlp\.input_linear"):
        load_moe(tmp_path, LAYER, quantize=False)


@pytest.mark.parametrize(
    "name", ["share_expert.up_proj.weight", "mlp.up_proj.weight", "moe.router.expert_bias"]
)
def test_any_feed_forward_tensor_beside_the_block_is_named(tmp_path, name):
    tensors = tiny.read_tensors(TinyModel("mixtral").save(tmp_path))
    tiny.write_tensors(tmp_path, tensors | {f"model.layers.3.{name}": tiny.torch.ones(2)})
    with pytest.warns(UserWarning, match=f"does not use.*: model.layers.3.{name}$"):
        load_moe(tmp_path, LAYER, quantize=False)


@pytest.mark.parametrize("width", [64, 128], ids=["gate_up is square", "down is square"])
def test_qwen3_vl_is_published_transposed(tmp_path, width):
    model = TinyModel("qwen3_vl_moe", moe_intermediate_size=width)
    model.save(tmp_path, publishers_names=False)
    edit_tensors(tmp_path, lambda name, t: (name, t.mT if ".experts." in name else t))
    assert_matches(MoE.from_pretrained(tmp_path, LAYER, quantize=False), model)


def test_llama4_is_also_published_one_expert_at_a_time(tmp_path):
    model = TinyModel("llama4")
    tensors = tiny.read_tensors(model.save(tmp_path))
    (stem,) = (name.removesuffix("down_proj") for name in tensors if name.endswith("down_proj"))
    gate, up = tensors.pop(f"{stem}gate_up_proj").chunk(2, dim=-1)
    for part, stack in {"gate": gate, "up": up, "down": tensors.pop(f"{stem}down_proj")}.items():
        tensors |= {f"{stem}{e}.{part}_proj.weight": m.T.clone() for e, m in enumerate(stack)}
    tiny.write_tensors(tmp_path, tensors)
    assert_matches(MoE.from_pretrained(tmp_path, LAYER, quantize=False), model)


@pytest.mark.parametrize(
    ("wrap", "prefix"),
    [
        (lambda text: text, "model."),
        (lambda text: {"model_type": "kimi_k25", "text_config": text}, "language_model.model."),
        (lambda text: {"model_type": "other", "llm_config": text}, "language_model.model."),
    ],
    ids=["K2", "K2.5", "any wrapper"],
)
def test_kimi_k2_as_it_is_published(tmp_path, wrap, prefix):
    def publish(config):
        text = config | {"model_type": "kimi_k2", "scoring_func": "sigmoid"}
        config.clear()
        config.update(wrap(text))

    model = TinyModel("deepseek_v3", n_group=1, topk_group=1, routed_scaling_factor=2.827)
    tiny.edit_config(model.save(tmp_path), publish)
    edit_tensors(tmp_path, lambda name, t: (prefix + name.removeprefix("model."), t))
    assert_matches(MoE.from_pretrained(tmp_path, LAYER, quantize=False), model)


def test_model_type_overrides_the_configs(tmp_path):
    model = TinyModel("mixtral")
    tiny.edit_config(model.save(tmp_path), lambda config: config.update(model_type="mixtrall"))
    with pytest.raises(ValueError, match=r"'mixtrall'.*closest are mixtral.*model_type="):
        load_moe(tmp_path, LAYER)
    options = {"quantize": False, "model_type": "mixtral"}
    assert_matches(MoE.from_pretrained(tmp_path, LAYER, **options), model)
    assert not linen.MoE.from_pretrained(tmp_path, LAYER, model_type="jamba")[0].renormalize
    with pytest.raises(ValueError, match="got model_type 'zaya', which is not supported"):
        load_moe(tmp_path, LAYER, model_type="zaya")
    with pytest.raises(TypeError, match="model_type must be a str or None; got Family"):
        load_moe(tmp_path, LAYER, model_type=FAMILIES["mixtral"])


def test_a_user_adds_a_family(tmp_path, own_families):
    def rename(name, tensor):
        name = name.replace("mlp.gate.", "ff.chooser.").replace("mlp.experts.", "ff.")
        return re.sub(r"ff\.(\w+)_proj", r"ff.w_\1", name.replace("model.layers", "h")), tensor

    def relabel(config):
        config.update(model_type="my_moe", raw_weights=not config.pop("norm_topk_prob"))

    model = TinyModel("qwen3_moe")
    tiny.edit_config(model.save(tmp_path, publishers_names=False), relabel)
    edit_tensors(tmp_path, rename)
    family = FAMILIES["mixtral"].but(
        intermediate=Key("moe_intermediate_size"),
        renormalize=Derived(lambda raw: not raw, Key("raw_weights", default=False)),
        layers=("h.",),
        blocks=("ff.",),
        tensors={"router": ("chooser.weight",)},
        experts=(layouts.fused("", "w_gate_up", "w_down", stacked=True),),
    )
    register_family("my_moe", family)
    assert_matches(MoE.from_pretrained(tmp_path, LAYER, quantize=False), model)

    register_family("my_moe", family.but(use_choice_bias=True))
    with pytest.raises(ValueError, match=r"no tensor for the layer's choice_bias, such as .*ff\."):
        load_moe(tmp_path, LAYER)


def test_a_bad_family_is_named():
    with pytest.raises(TypeError, match="'scoring' is no option of MoE"):
        FAMILIES["mixtral"].but(scoring="sigmoid")
    with pytest.raises(TypeError, match=r"router needs a tuple of spellings, such as \('w',\)"):
        FAMILIES["mixtral"].but(tensors={"router": "w"})
    with pytest.raises(TypeError, match="experts needs a tuple of layouts"):
        FAMILIES["mixtral"].but(experts=layouts.stacks())
    with pytest.raises(TypeError, match="takes a str and a Family; got str and str"):
        register_family("my_moe", "mixtral")
