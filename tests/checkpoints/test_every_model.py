"""Every model type with experts in transformers gives its own block's result, or is refused."""

import json
import pathlib

import jax
import numpy as np
import pytest
from support import every_model, model_table
from support.every_model import TinyModel
from support.implementations import make_mesh
from support.tolerance import assert_tokens_close

from jax_megamoe.checkpoints import FAMILIES, load_moe
from jax_megamoe.checkpoints.families import LEFT_OUT, find_family
from jax_megamoe.layers.moe import apply_moe
from jax_megamoe.nnx import MoE

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore:Initializing zero-element tensors"),
]

FLOAT32 = (1e-4, 1e-4)
TYPES = every_model.model_types()
REFUSED = [name for name in TYPES if name.replace("-", "_") in LEFT_OUT]
LOADED = [name for name in TYPES if name not in REFUSED]
TEXT_MODELS = [name for name in every_model.text_types() if name.removesuffix("_text") in FAMILIES]

# Step's config overwrites its activation, and Phi's router makes two choices whatever it is told.
CANNOT_CHANGE = {"step3p7": {"hidden_act"}, "phimoe": {"num_experts_per_tok"}}

_RNG = np.random.default_rng(0)
X = _RNG.standard_normal((4, 8, every_model.HIDDEN), np.float32)
TOKEN_IDS = _RNG.integers(0, every_model.VOCABULARY, X.shape[:2])


def without(config, keys):
    kept = {key: value for key, value in config.items() if key not in keys}
    return {k: without(v, keys) if isinstance(v, dict) else v for k, v in kept.items()}


def keys_at_default(model):
    return {key for key, (value, default) in model.keys_read().items() if value == default}


@pytest.mark.parametrize("model_type", [*LOADED, "kimi_k25"])  # which only wraps another type
def test_block_matches_transformers(model_type, tmp_path):
    usual = TinyModel(model_type)
    full = json.loads(usual.model.config.to_json_string(use_diff=False))
    short = without(full, keys_at_default(usual) - {"num_experts_per_tok"})
    described = [find_family(c, "it").describe(c, "it", usual.layer) for c in (full, short)]
    assert described[0] == described[1], "an absent key must have transformers' default"

    model = usual.with_other_values()
    expected = model.block_output(X, TOKEN_IDS)
    assert keys_at_default(model) == CANNOT_CHANGE.get(model_type, set())
    for publishers_names in (True, False):
        folder = model.save(tmp_path / str(publishers_names), publishers_names)
        config, arrays = load_moe(folder, model.layer, quantize=False)
        assert_tokens_close(apply_moe(config, arrays, X, TOKEN_IDS)[0], expected, FLOAT32)


@pytest.mark.long
@pytest.mark.parametrize("model_type", LOADED + TEXT_MODELS)
def test_the_usual_config_on_four_ranks(model_type, tmp_path):
    model, mesh = TinyModel(model_type), make_mesh("cpu", (4,), ("ep",))
    block = MoE.from_pretrained(model.save(tmp_path), model.layer, quantize=False, mesh=mesh)
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("ep")))
    assert_tokens_close(block(x, TOKEN_IDS), model.block_output(X, TOKEN_IDS), FLOAT32)


@pytest.mark.parametrize("model_type", REFUSED)
def test_a_type_that_is_left_out_says_what_it_needs(model_type):
    config = every_model.transformers.CONFIG_MAPPING[model_type]().to_dict()
    with pytest.raises(ValueError, match=f"model_type '{model_type}.*not supported: it needs "):
        find_family(config, "it")


def test_at_least_seventy_types_load():
    assert len(LOADED) >= 70 and set(LOADED) <= set(FAMILIES)


def test_the_manuals_tables_come_from_the_code():
    page = (pathlib.Path(__file__).parents[2] / "docs/reference/families.md").read_text()
    for table in model_table.tables():
        assert f"\n\n{table}\n\n" in page, "run python tests/support/model_table.py"
