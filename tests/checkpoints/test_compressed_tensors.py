"""Checkpoints that compressed-tensors writes, kept as they are stored."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import compressed
from support import tiny_models as tiny
from support.implementations import make_mesh
from support.tolerance import assert_same_bits, assert_tokens_close

import jax_megamoe as mm
from jax_megamoe import linen
from jax_megamoe.checkpoints import experts_of, load_moe
from jax_megamoe.nnx import MoE

preset, scheme = compressed.preset, compressed.scheme
MATRICES = ("gate", "up", "down")
KIMI = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}

SCHEMES = {
    "FP8_BLOCK": (preset("FP8_BLOCK"), "fp8"),
    "FP8": (preset("FP8"), "fp8"),
    "FP8_DYNAMIC": (preset("FP8_DYNAMIC"), "e4m3_1xall_bf16"),
    "MXFP8": (preset("MXFP8"), "mxfp8"),
    "MXFP4": (preset("MXFP4"), "mxfp4"),
    "NVFP4": (preset("NVFP4"), "nvfp4"),
    "Kimi": (scheme(**KIMI), "int4"),
    "W4A16": (preset("W4A16"), "int4_1x128_bf16"),
    "W4A16_ASYM": (preset("W4A16_ASYM"), "int4_1x128_bf16_zp"),
    "W4AFP8": (preset("W4AFP8"), "int4_1x128_bf16"),
    "W8A16": (preset("W8A16"), "int8_1x128_bf16"),
    "W8A8": (preset("W8A8"), "int8_1xall_bf16"),
    "int8 asymmetric": (scheme(strategy="channel", symmetric=False), "int8_1xall_bf16_zp"),
    "int4 per tensor": (scheme(num_bits=4, symmetric=False), "int4_allxall_bf16_zp"),
}


def save(folder, *schemes, family="deepseek_v3", ignore=(), **changes):
    tiny.build(family, **changes).save_pretrained(folder)
    return compressed.compress(folder, *schemes, ignore=ignore)


def values_of(matrix):
    return np.asarray(mm.dequantize(matrix) if isinstance(matrix, mm.QArray) else matrix, "f4")


def assert_holds(arrays, decoded, rtol=0.0):
    for name in MATRICES:
        stem = "model.layers.1.mlp.{}." + f"{name}_proj.weight"
        routed = [decoded[stem.format(f"experts.{e}")] for e in range(tiny.EXPERTS)]
        np.testing.assert_allclose(values_of(getattr(experts_of(arrays), name)), routed, rtol)
        if shared := experts_of(arrays, "shared_"):
            wanted = decoded[stem.format("shared_experts")]
            np.testing.assert_allclose(values_of(getattr(shared, name))[0], wanted, rtol)


def assert_computes(block, folder):
    x, _ = tiny.inputs()
    floats = MoE.from_pretrained(folder, 1, quantize=False, dtype=jnp.float32)
    assert_tokens_close(block(x), floats(x), (1e-5, 1e-5))


@pytest.mark.parametrize("name", SCHEMES)
def test_a_scheme_is_kept_at_its_size(tmp_path, name):
    decoded, format = save(tmp_path, SCHEMES[name][0]), SCHEMES[name][1]
    config, arrays = load_moe(tmp_path, 1, quantize="stored")
    assert config.quantize == format
    rtol = 2**-7 if name == "NVFP4" else 0  # which the library decodes in bfloat16
    assert_holds(arrays, decoded, rtol)
    assert_holds(load_moe(tmp_path, 1, quantize=False)[1], decoded, rtol)

    held = jax.tree.leaves(experts_of(arrays))
    stored = (t.nbytes for n, t in tiny.read_tensors(tmp_path).items() if ".1.mlp.experts" in n)
    bits = sum(leaf.size * jax.dtypes.itemsize_bits(leaf.dtype) for leaf in held)
    assert bits / 8 <= 1.001 * sum(stored)


@pytest.mark.parametrize("name", ["FP8_DYNAMIC", "MXFP8", "NVFP4", "W4A16", "W4A16_ASYM"])
def test_the_block_computes_with_what_is_stored(tmp_path, name):
    save(tmp_path, SCHEMES[name][0], family="qwen3_moe")
    mesh = make_mesh("cpu", (2,), ("ep",)) if name in ("NVFP4", "W4A16_ASYM") else None
    assert_computes(MoE.from_pretrained(tmp_path, 1, quantize="stored", mesh=mesh), tmp_path)


def test_kimis_shared_expert_stays_in_floats_and_transformers_agrees(tmp_path):
    save(tmp_path, scheme(**KIMI), ignore=["re:.*self_attn.*", "re:.*shared_experts.*"])
    module, variables = linen.MoE.from_pretrained(tmp_path, 1, quantize="stored")
    assert module.quantize == tuple((name, "int4") for name in MATRICES)
    assert "shared_gate" in variables["params"] and "gate_int4_qvalue" in variables["constants"]

    tensors = tiny.read_tensors(tmp_path)  # so that transformers decodes in float32
    tiny.write_tensors(
        tmp_path, {n: t.float() if t.is_floating_point() else t for n, t in tensors.items()}
    )
    tiny.edit_config(
        tmp_path,
        lambda c: c["quantization_config"]["ignore"].extend(["re:.*layers.0.*", "lm_head"]),
    )
    theirs = tiny.transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    x, _ = tiny.inputs()
    assert_tokens_close(module.apply(variables, x), tiny.block_output(theirs, 1, x), (1e-4, 1e-4))


def test_only_the_groups_that_target_the_experts_count(tmp_path):
    attention = preset("W3A16", ["re:.*self_attn.o_proj"])
    shared, routed = preset("W4A16", ["re:.*shared_experts.*"]), preset("FP8_BLOCK")
    decoded = save(tmp_path, routed, attention, shared)
    config, arrays = load_moe(tmp_path, 1, quantize="stored")
    assert (config.format_of("up"), config.format_of("shared_up")) == ("fp8", "int4_1x128_bf16")
    assert_holds(arrays, decoded)
    assert (
        experts_of(load_moe(tmp_path, 1, quantize=True)[1], "shared_").up.dtype == jnp.float8_e4m3fn
    )


def test_down_may_have_another_scheme_than_gate_and_up(tmp_path):
    down = preset("FP8_DYNAMIC", ["re:.*down_proj"])
    decoded = save(tmp_path, scheme(**KIMI), down, family="qwen3_moe")
    assert_holds(load_moe(tmp_path, 1, quantize="stored")[1], decoded)
    assert_computes(MoE.from_pretrained(tmp_path, 1, quantize="stored"), tmp_path)


@pytest.mark.parametrize("ignore", ["re:.*down_proj", r"re:.*experts\.5\..*"])
def test_what_one_layer_cannot_hold_comes_as_floats(tmp_path, ignore):
    decoded = save(tmp_path, scheme(**KIMI), family="qwen3_moe", ignore=[ignore])
    config, arrays = load_moe(tmp_path, 1, mesh=make_mesh("cpu", (8,), ("ep",)))
    assert not config.quantize
    assert_holds(arrays, decoded)


def test_a_stack_of_unlike_formats_comes_as_floats(tmp_path):
    decoded = save(tmp_path, scheme(**KIMI), family="qwen3_moe")  # which leaves layer 0 in floats
    config, stack = load_moe(tmp_path, [1, 0])
    assert not config.quantize
    assert_holds({key: array[0] for key, array in stack.items()}, decoded)
    assert_same_bits(stack["up"][1], load_moe(tmp_path, 0)[1]["up"])


def test_a_format_that_cannot_take_the_options_comes_as_floats(tmp_path):
    decoded = save(tmp_path, scheme(**KIMI), family="qwen3_moe")
    assert load_moe(tmp_path, 1, compute_dtype=jnp.int8)[0].quantize == "int4"
    config, arrays = load_moe(tmp_path, 1, compute_dtype=jnp.float8_e4m3fn)
    assert not config.quantize
    assert_holds(arrays, decoded)


@pytest.mark.parametrize("scale_dtype", [tiny.torch.bfloat16, tiny.torch.float32])
def test_nvfp4_with_wide_scales_keeps_its_global_scale(tmp_path, scale_dtype):
    nvfp4 = preset("NVFP4")
    nvfp4.weights.scale_dtype = scale_dtype
    decoded = save(tmp_path, nvfp4, family="qwen3_moe")
    scale = tiny.read_tensors(tmp_path)["model.layers.1.mlp.experts.0.up_proj.weight_scale"]
    assert scale.dtype == scale_dtype
    for quantize in ("stored", False):
        assert_holds(load_moe(tmp_path, 1, quantize=quantize)[1], decoded, 2**-7)


def test_floats_beside_calibrated_scales_are_the_weights(tmp_path):
    tiny.build("qwen3_moe").save_pretrained(tmp_path)
    wanted, scale = load_moe(tmp_path, 1)[1], "model.layers.1.mlp.experts.0.up_proj.weight_scale"
    tiny.write_tensors(tmp_path, tiny.read_tensors(tmp_path) | {scale: tiny.torch.ones(1) / 9})
    section = {"quant_method": "compressed-tensors", "quantization_status": "frozen"}
    tiny.edit_config(tmp_path, lambda config: config.update(quantization_config=section))
    with pytest.warns(UserWarning, match="does not use.*weight_scale"):
        jax.tree.map(assert_same_bits, load_moe(tmp_path, 1)[1], wanted)


@pytest.mark.parametrize(("name", "message"), [("W3A16", "3 bits"), ("MXFP6A16", "'mxfp6-pack")])
def test_an_unsupported_scheme_is_named(tmp_path, name, message):
    save(tmp_path, preset(name), family="qwen3_moe")
    with pytest.raises(ValueError, match=f"config.json of .*{message}"):
        load_moe(tmp_path, 1)


def test_a_named_format_keeps_the_codes_that_fit_it(tmp_path):
    decoded = save(tmp_path, preset("W4A16"), family="qwen3_moe")
    assert_holds(load_moe(tmp_path, 1, quantize="int4")[1], decoded)


@pytest.mark.parametrize(
    ("family", "name", "width", "fuse"),
    [
        ("deepseek_v3", "FP8_BLOCK", 224, True),  # as many scales as if blocks ran on into up
        ("qwen3_moe", "FP8_BLOCK", 192, True),
        ("qwen3_moe", "FP8_BLOCK", 192, False),
        ("qwen3_moe", "FP8", 128, True),
        ("qwen3_moe", "NVFP4", 128, True),
        ("qwen3_moe", "W4A16_ASYM", 128, True),
        ("mixtral", "MXFP4", 128, True),
        ("deepseek_v4", "FP8_DYNAMIC", 128, True),
    ],
)
def test_restacking_the_experts_changes_nothing(tmp_path, family, name, width, fuse):
    size = "intermediate_size" if family == "mixtral" else "moe_intermediate_size"
    changes = {} if width == tiny.WIDTH else {size: width}
    save(tmp_path / "apart", SCHEMES[name][0], family=family, **changes)
    compressed.restack(tmp_path / "apart", tmp_path / "stacked", fuse_gate_up=fuse)
    assert not any(".experts.0." in name for name in tiny.read_tensors(tmp_path / "stacked"))
    apart, stacked = (load_moe(tmp_path / f, 1, quantize="stored")[1] for f in ("apart", "stacked"))
    jax.tree.map(assert_same_bits, stacked, apart)


def test_gpt_oss_as_linear_layers_is_neither_transposed_nor_interleaved(tmp_path):
    tiny.build("gpt_oss").save_pretrained(apart := tmp_path / "apart")
    tensors, module = tiny.read_tensors(apart), "model.layers.1.mlp.experts"
    for kind, suffix in [("weight", ""), ("bias", "_bias")]:
        gate_up, down = (tensors.pop(f"{module}.{n}_proj{suffix}") for n in ("gate_up", "down"))
        stacks = {"gate": gate_up[..., ::2], "up": gate_up[..., 1::2], "down": down}
        for name, stack in stacks.items():
            tensors |= {
                f"{module}.{e}.{name}_proj.{kind}": a.t().clone() for e, a in enumerate(stack)
            }
    tiny.write_tensors(apart, tensors)
    x, _ = tiny.inputs()
    block = MoE.from_pretrained(apart, 1, quantize=False)
    assert_tokens_close(block(x), tiny.block_output(tiny.build("gpt_oss"), 1, x), (1e-4, 1e-4))

    decoded = compressed.compress(apart, preset("FP8_DYNAMIC"))
    compressed.restack(apart, tmp_path / "stacked")
    _, arrays = load_moe(tmp_path / "stacked", 1, quantize="stored")
    assert_holds(arrays, decoded)
    assert_same_bits(arrays["up_bias"], block.up_bias[...])


def test_groups_in_activation_order_are_decoded_to_floats(tmp_path):
    decoded = save(tmp_path, scheme(**KIMI), family="qwen3_moe")
    stem, tensors = "model.layers.1.mlp.experts.0.up_proj", tiny.read_tensors(tmp_path)
    groups = tiny.torch.arange(tiny.HIDDEN, dtype=tiny.torch.int32) % 8
    tiny.write_tensors(tmp_path, tensors | {f"{stem}.weight_g_idx": groups})
    scale = tensors[f"{stem}.weight_scale"].float()
    codes = (decoded[f"{stem}.weight"] / scale.repeat_interleave(32, 1)).round()
    decoded[f"{stem}.weight"] = codes * scale[:, groups]
    assert_holds(load_moe(tmp_path, 1)[1], decoded)
