"""A placed block is saved as the model that it is."""

import jax
import numpy as np
import pytest
from flax import nnx
from support import tiny_models as tiny
from support.blocks import with_trained_adapters
from support.implementations import make_mesh

from jax_megamoe import linen
from jax_megamoe.nnx import MoE

pytestmark = pytest.mark.usefixtures("quick_compilation")

PLANS = np.array([[7, 6, 5, 4, 3, 2, 1, 0, 7, 7], [1, 2, 3, 4, 1, 5, 6, 7, 0, 2]])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tiny.build("gpt_oss").save_pretrained(folder := tmp_path_factory.mktemp("gpt_oss"))
    return folder


def contents(folder):
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    assert any(name.endswith(".safetensors") for name in files)
    return files


def test_a_placed_stack_writes_the_files_that_it_wrote_before(source, tmp_path):
    run = {"mesh": make_mesh("cpu", (2,), ("ep",)), "exchange": ("all_to_all",)}
    block = with_trained_adapters(MoE.from_pretrained(source, range(2), lora_rank=2, **run))
    for name in ("before", "after"):
        block.save_pretrained(tmp_path / name / "model", source, range(2))
        block.save_adapters(tmp_path / name / "adapters", source, range(2))
        block.place(PLANS)
    for kind in ("model", "adapters"):
        assert contents(tmp_path / "after" / kind) == contents(tmp_path / "before" / kind)

    nnx.update(block, {"placement": jax.device_put(PLANS[::-1], block.placement.sharding)})
    with pytest.raises(ValueError, match="placed by another plan"):
        block.save_pretrained(tmp_path / "mixed", source, range(2))
    assert not (tmp_path / "mixed").exists()


def test_so_does_a_quantised_block_in_linen(source, tmp_path):
    module, variables = linen.MoE.from_pretrained(source, 1, quantize="int8")
    for name in ("before", "after"):
        module.save_pretrained(variables, tmp_path / name, source, 1)
        module, variables = module.place(variables, PLANS[0])
    assert contents(tmp_path / "after") == contents(tmp_path / "before")


def test_a_block_is_loaded_in_the_models_order(source):
    with pytest.raises(TypeError, match="load the block, and then call place"):
        MoE.from_pretrained(source, 1, num_places=10)
