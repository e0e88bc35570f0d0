"""Whatever the options, loading with the defaults gives back the block that was saved."""

import tempfile

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import properties
from support import tiny_models as tiny
from support.implementations import make_mesh
from support.tolerance import assert_same_bits

import jax_megamoe as mm
from jax_megamoe.checkpoints import load_moe, save_adapters, save_moe
from jax_megamoe.layers.state import fetch

pytestmark = pytest.mark.usefixtures("quick_compilation")

LAYERS = {"granitemoe": [0, 1, [1, 0]], "gpt_oss": [1, [0, 1]], "deepseek_v3": [1, [1]]}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = {}
    for family in LAYERS:
        for dtype in ("float32", "bfloat16"):
            model = tiny.build.__wrapped__(family).to(getattr(tiny.torch, dtype))
            folders[family, dtype] = tmp_path_factory.mktemp(family)
            model.save_pretrained(folders[family, dtype], max_shard_size="2MB")
    return folders


@st.composite
def cases(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    family, way = one_of(*LAYERS), one_of("adapters", "merged", "apart")
    options = {
        "quantize": one_of("stored", False, True, "int4", "mxfp4", "int8"),
        "dtype": one_of(None, jnp.float32, jnp.bfloat16),
        "param_dtype": one_of(None, jnp.float32, jnp.float16),
        "compute_dtype": one_of(None, jnp.bfloat16),
        "mesh": one_of(None, make_mesh("cpu", (2,), ("ep",))),
    }
    if way == "adapters" or draw(st.booleans()):
        options["lora_rank"], options["lora_alpha"] = one_of(1, 3, 8), one_of(None, 5, 0.7)
        options["lora_matrices"] = one_of(None, ("gate",), ("up", "down"), ("gate", "up"))
    layer = one_of(*LAYERS[family])
    if (way == "adapters" or isinstance(layer, list)) and draw(st.booleans()):
        options["top_k"] = 3
    return family, one_of("float32", "bfloat16"), layer, options, way


def trained(config, arrays, everything):
    rng, moved = np.random.default_rng(0), dict(arrays)
    for weight in config.weights():
        if weight.adapter or (everything and (weight.trainable or weight.name == "choice_bias")):
            step = rng.normal(0, 0.01, weight.shape).astype(weight.dtype)
            moved[weight.name] = np.asarray(arrays[weight.name]) + step
    return moved


def values(config, arrays, name, merged):
    value = fetch(arrays, name)
    value = np.float64(mm.dequantize(value) if isinstance(value, mm.QArray) else value)
    if not (merged and name in config.adapted):
        return value
    a, b = (np.float64(arrays[f"{name}_lora_{factor}"]) for factor in "ab")
    return value + config.lora_scale * b @ a


@properties.examples(12, 150)
def test_a_saved_block_comes_back(sources, count):
    @properties.drawing(count)
    @given(cases())
    def check(case):
        family, stored, layer, options, way = case
        source = sources[family, stored]
        config, arrays = load_moe(source, layer, **options)
        arrays = trained(config, arrays, everything=way != "adapters")
        with tempfile.TemporaryDirectory() as folder:
            if way == "adapters":
                save_adapters(folder, config, arrays, source, layer)
                again, found = load_moe(source, layer, adapters=folder)
            else:
                save_moe(folder, config, arrays, source, layer, merge=way == "merged")
                again, found = load_moe(folder, layer)

        assert again.top_k == config.top_k
        assert again.adapted == (() if way == "merged" else config.adapted)
        assert not again.adapted or again.lora_scale == config.lora_scale
        for weight in again.weights():
            wanted = values(config, arrays, weight.name, way == "merged")
            error = (
                2**-23 * np.abs(wanted).max() * (way == "merged" and weight.name in config.adapted)
            )
            np.testing.assert_allclose(values(again, found, weight.name, False), wanted, 0, error)
        if way == "adapters":
            assert (again.dtype, again.compute_dtype) == (config.dtype, config.compute_dtype)
            for key, array in arrays.items():
                assert_same_bits(found[key], array)

    check()
