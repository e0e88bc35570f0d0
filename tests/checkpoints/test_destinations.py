"""A save loses nothing that its folder holds, and mixes no two models."""

import shutil

import jax
import jax.numpy as jnp
import pytest
from support import tiny_models as tiny
from support.blocks import with_trained_adapters
from support.folders import contents, publish
from support.tolerance import assert_same_bits, assert_tokens_close

from jax_megamoe import linen
from jax_megamoe.checkpoints import Checkpoint, load_moe
from jax_megamoe.nnx import MoE

pytestmark = pytest.mark.usefixtures("quick_compilation")

X, _ = tiny.inputs()


@pytest.fixture
def source(tmp_path):
    tiny.build("mixtral").save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def tuned(source, layer, **options):
    return with_trained_adapters(MoE.from_pretrained(source, layer, lora_rank=2, **options))


def assert_holds(folder, block, layer):
    assert_tokens_close(MoE.from_pretrained(folder, layer)(X), block(X), (1e-5, 1e-5))


def assert_refused(block, folder, *arguments, match, error=FileExistsError, **options):
    before = contents(folder)
    with pytest.raises(error, match=match):
        block.save_pretrained(folder, *arguments, **options)
    assert contents(folder) == before


def changed(source, folder, name="model.norm.weight"):
    tensors = tiny.read_tensors(shutil.copytree(source, folder))
    tiny.write_tensors(folder, tensors | {name: tensors[name] * 2})
    return folder


@pytest.mark.parametrize("quantize", ["stored", "int4"])
@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.parametrize("then_from", ["source", "copy"])
def test_blocks_that_are_saved_in_turn_all_stay(source, tmp_path, quantize, merge, then_from):
    blocks, copy = [tuned(source, layer, quantize=quantize) for layer in (0, 1)], tmp_path / "copy"
    blocks[0].save_pretrained(copy, source, 0, merge=merge)
    for layer in (1, 0):
        blocks[layer].down_lora_b[...] *= 2
        blocks[layer].save_pretrained(copy, tmp_path / then_from, layer, merge=merge)
    for layer, block in enumerate(blocks):
        assert_holds(copy, block, layer)


@pytest.mark.parametrize(
    ("loading", "saving"),
    [
        ({"quantize": "int4"}, {"merge": False}),
        ({"quantize": True}, {}),
        ({"dtype": jnp.bfloat16}, {}),
        ({}, {"dtype": jnp.bfloat16}),
    ],
)
def test_the_only_fine_weights_are_not_rounded(source, loading, saving):
    assert_refused(tuned(source, 0, **loading), source, source, 0, match="only copy", **saving)


def test_an_earlier_result_is_not_rounded(source, tmp_path):
    block, copy = MoE.from_pretrained(source, 0), tmp_path / "copy"
    block.up[...] *= 1.1
    block.save_pretrained(copy, source, 0)
    block.quantize("int4")
    assert_refused(block, copy, source, 0, match="rounded to int4")

    tuned(source, 1, quantize="int4").save_pretrained(copy, source, 1)
    assert_refused(
        MoE.from_pretrained(copy, 1, quantize="int4"), copy, source, 1, match="only copy"
    )


@pytest.mark.parametrize(
    "name", ["model.norm.weight", "model.layers.0.block_sparse_moe.experts.3.w2.weight"]
)
def test_another_tuning_of_the_model_is_not_overwritten(source, tmp_path, name):
    other = changed(source, tmp_path / "other", name)
    assert_refused(tuned(source, 0), other, source, 0, match=f"another model .* differ in {name}")


def test_another_model_is_not_overwritten(source, tmp_path):
    block, other = tuned(source, 0), tmp_path / "other"
    tiny.build("qwen3_moe").save_pretrained(other)
    assert_refused(block, other, source, 0, match="holds another model")
    with pytest.raises(FileExistsError, match="holds another model"):
        block.save_adapters(other, source, 0)
    (other / "model.safetensors").rename(other / "pytorch_model.bin")
    assert_refused(block, other, source, 0, match="holds another model")


def test_two_tunings_of_one_layer_are_not_taken_for_each_other(source, tmp_path):
    for rank, folder in enumerate("ab", 1):
        block = with_trained_adapters(MoE.from_pretrained(source, 0, lora_rank=rank))
        block.save_pretrained(tmp_path / folder, source, 0)
    assert_refused(tuned(source, 1), tmp_path / "b", tmp_path / "a", 1, match="another model")


def test_a_folders_own_files_stay(source, tmp_path):
    (source / "README.md").write_text("published")
    (run := tmp_path / "run").mkdir()
    (run / "README.md").write_text("my notes")
    (block := tuned(source, 0)).save_pretrained(run, source, 0)
    assert (run / "README.md").read_text() == "my notes"
    assert_holds(run, block, 0)


def test_a_link_is_replaced_and_not_written_through(source, tmp_path):
    (links := tmp_path / "links").mkdir()
    for path in source.iterdir():
        (links / path.name).symlink_to(path)
    before = contents(source)
    (block := tuned(links, 0)).save_pretrained(links, links, 0)
    assert contents(source) == before
    assert_holds(links, block, 0)


def test_the_hubs_cache_is_not_written_to(source, tmp_path, monkeypatch):
    snapshot = publish(monkeypatch, tmp_path / "cache", "us/tiny", main=source)["main"]
    (link := tmp_path / "link").symlink_to(snapshot)
    block = tuned("us/tiny", 0)
    for folder in (snapshot, link):
        assert_refused(block, folder, folder, 0, match="Hub's cache", error=ValueError)
    with pytest.raises(ValueError, match="Hub's cache"):
        block.save_adapters(snapshot, "us/tiny", 0)


def test_a_copy_is_of_the_revision_that_was_loaded(source, tmp_path, monkeypatch):
    (source / "tokenizer.json").write_text("{}")
    main = changed(source, tmp_path / "main")
    publish(monkeypatch, tmp_path / "cache", "us/tiny", v1=source, main=main)
    through_jit = jax.jit(lambda block: block)
    through_jit(MoE.from_pretrained("us/tiny", 0))
    block = through_jit(MoE.from_pretrained("us/tiny", 0, revision="v1"))
    block.save_pretrained(tmp_path / "nnx", "us/tiny", 0)
    module, variables = linen.MoE.from_pretrained("us/tiny", 0, revision="v1")
    module.save_pretrained(variables, tmp_path / "linen", "us/tiny", 0)
    assert contents(tmp_path / "nnx") == contents(tmp_path / "linen") == contents(source)

    with pytest.raises(ValueError, match="came from commit 0000"):
        block.save_pretrained(tmp_path / "mixed", Checkpoint("us/tiny"), 0)
    with pytest.raises(ValueError, match="give it to Checkpoint"):
        load_moe(Checkpoint("us/tiny"), 0, revision="v1")


def test_blocks_of_two_models_still_average(source, tmp_path):
    other = shutil.copytree(source, tmp_path / "other")
    first, second = (MoE.from_pretrained(folder, 0) for folder in (source, other))
    assert_same_bits(jax.tree.map(lambda a, b: (a + b) / 2, first, second).up[...], first.up[...])
