"""A tuned block goes back into its checkpoint, where transformers finds it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import every_model
from support import tiny_models as tiny
from support.blocks import with_trained_adapters
from support.every_model import TinyModel
from support.implementations import make_mesh
from support.tolerance import assert_same_bits, assert_tokens_close

from jax_megamoe import linen
from jax_megamoe.checkpoints import Checkpoint, load_moe, save_moe
from jax_megamoe.checkpoints.families import LEFT_OUT
from jax_megamoe.nnx import MoE

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore:Initializing zero-element tensors"),
    pytest.mark.filterwarnings("error:the block differs"),
]

FLOAT32 = (1e-4, 1e-4)
X, _ = tiny.inputs()
QUICK = ("dbrx", "gpt_oss", "nemotron_h", "qwen3_next")
TYPES = [name for name in every_model.model_types() if name.replace("-", "_") not in LEFT_OUT]
long = pytest.mark.long


def theirs(folder, layer):
    model = tiny.transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    return tiny.block_output(model, layer, X)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    tiny.build("mixtral").save_pretrained(folder, max_shard_size="2MB")
    return folder


@pytest.mark.parametrize(
    "model_type", [name if name in QUICK else pytest.param(name, marks=long) for name in TYPES]
)
def test_another_models_block_is_written_as_transformers_writes_it(model_type, tmp_path):
    """The same tensors as transformers saves, so it reads them as its own."""
    model = TinyModel(model_type).with_other_values()
    for publishers_names in (True, False):
        folder = model.save(tmp_path / f"wanted {publishers_names}", publishers_names)
        wanted, other = Checkpoint(folder), tmp_path / f"other {publishers_names}"
        config, arrays = load_moe(wanted, model.layer, quantize=False)
        blank = {key: np.zeros(array.shape, array.dtype) for key, array in arrays.items()}
        save_moe(other, config, blank, wanted, model.layer)
        assert not any(map(np.any, load_moe(other, model.layer, quantize=False)[1].values()))

        save_moe(other, config, arrays, other, model.layer)
        found = Checkpoint(other)
        assert found.names() == wanted.names()
        for name in wanted.names():
            np.testing.assert_array_equal(found[name], wanted[name], name, strict=True)


@pytest.mark.parametrize(("quantize", "ranks"), [(False, 1), pytest.param("int4", 2, marks=long)])
def test_transformers_agrees_with_a_tuned_stack(source, tmp_path, quantize, ranks):
    mesh = make_mesh("cpu", (ranks,), ("ep",)) if ranks > 1 else None
    options = {"quantize": quantize, "lora_rank": 2, "lora_alpha": 6, "mesh": mesh}
    block = with_trained_adapters(MoE.from_pretrained(source, [1, 0], **options))
    block.router[...] *= 1.5
    block.save_pretrained(tmp_path, source, [1, 0])
    for index, layer in enumerate([1, 0]):
        assert_tokens_close(block(X, layer=index), theirs(tmp_path, layer), FLOAT32)
    assert not np.allclose(theirs(tmp_path, 0), theirs(source, 0), atol=0.01)


def test_unmerged_adapters_get_a_file_that_loads_again(source, tmp_path):
    options = {"quantize": False, "lora_rank": 2, "lora_alpha": 6}
    module, variables = linen.MoE.from_pretrained(source, [0, 1], **options)
    variables["params"]["down_lora_b"] += 0.1
    module.save_pretrained(variables, tmp_path, source, [0, 1], merge=False)
    assert_same_bits(theirs(tmp_path, 1), theirs(source, 1))
    again, found = linen.MoE.from_pretrained(tmp_path, [0, 1], quantize=False, adapters=tmp_path)
    assert again == module
    jax.tree.map(assert_same_bits, found, variables)


def test_adapters_that_do_not_fit_are_refused(source, tmp_path):
    block, path = MoE.from_pretrained(source, 0, quantize=False, lora_rank=2), tmp_path / "lora"
    block.save_adapters(path, source, 0)
    with pytest.raises(ValueError, match=r"has no model\.layers\.1\..*for other layers or models"):
        load_moe(source, 1, adapters=path)
    with pytest.raises(ValueError, match=r"lora_rank=4, but .* has rank 2"):
        load_moe(source, 0, adapters=path, lora_rank=4)
    with pytest.raises(ValueError, match=r"has shape \(8, 128, 2\), but .* needs \(8, 64, 2\)"):
        load_moe(source, 0, adapters=path, intermediate=64)
    with pytest.raises(ValueError, match="not a file from save_adapters"):
        load_moe(source, 0, adapters=source / "config.json")
    with pytest.raises(FileNotFoundError, match=r"adapters\.safetensors is missing"):
        load_moe(source, 0, adapters=source)


def test_what_cannot_be_saved_is_named(source, tmp_path):
    block = MoE.from_pretrained(source, 0, quantize=False, top_k=1)
    with pytest.raises(ValueError, match="each of the block's 1 layers once"):
        block.save_pretrained(tmp_path, source, [0, 1])
    with pytest.raises(ValueError, match="no adapters to save"):
        block.save_adapters(tmp_path, source, 0)
    with pytest.warns(UserWarning, match=r"differs from config\.json .* in top_k"):
        block.save_pretrained(tmp_path, source, 0)
    with pytest.raises(ValueError, match="dtype must be None or a float of 16 bits or more"):
        block.save_pretrained(tmp_path, source, 0, dtype=jnp.float8_e4m3fn)

    name = "model.layers.0.block_sparse_moe.experts.0.w1.weight"
    shard = tmp_path / Checkpoint(tmp_path).file_of(name)
    tensors = {k: tensor.clone() for k, tensor in tiny.safetensors_torch.load_file(shard).items()}
    tiny.safetensors_torch.save_file(tensors | {name: tensors[name].char()}, shard)
    with pytest.raises(ValueError, match="is quantised, and only floats are written"):
        block.save_pretrained(tmp_path / "again", tmp_path, 0)
