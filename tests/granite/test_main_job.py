"""Granite as it is published: loaded, tuned and saved, against transformers' own block."""

import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from support import tiny_models as tiny
from support.tolerance import assert_same_bits, assert_tokens_close

from jax_megamoe.nnx import MoE

LAYER = 12
FLOAT32 = (1e-4, 1e-4)
X, _ = tiny.inputs(1024)


def in_transformers(name, **options):
    model = tiny.transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    return model.requires_grad_(False)


def block_in_float32(model):
    model.model.layers[LAYER].float()
    return tiny.block_output(model, LAYER, X)


def tune(block, target):
    optimizer = nnx.Optimizer(block, optax.adam(1e-3), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(block, optimizer):
        trained = nnx.DiffState(0, nnx.LoRAParam)
        loss = nnx.value_and_grad(lambda b: ((b(X) - target) ** 2).mean(), argnums=trained)
        value, gradients = loss(block)
        optimizer.update(block, gradients)
        return value

    return [float(step(block, optimizer)) for _ in range(8)]


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep the copy's gigabytes


def test_load_tune_and_save(checkpoint, folder):
    peft, name = pytest.importorskip("peft"), checkpoint.name
    published = block_in_float32(model := in_transformers(name))
    assert_tokens_close(MoE.from_pretrained(name, LAYER)(X), published, FLOAT32)

    block = MoE.from_pretrained(name, LAYER, lora_rank=8)
    losses = tune(block, published / 2)
    assert losses[-1] < 0.5 * losses[0]
    tuned = block(X)

    block.save_adapters(folder / "adapters", name, LAYER)
    again = MoE.from_pretrained(name, LAYER, adapters=folder / "adapters")
    jax.tree.map(assert_same_bits, nnx.state(again), nnx.state(block))
    peft.PeftModel.from_pretrained(model, folder / "adapters").requires_grad_(False)
    assert_tokens_close(tuned, block_in_float32(model), FLOAT32)
    del model

    block.save_pretrained(copy := folder / "copy", name, LAYER)
    assert_tokens_close(tuned, tiny.block_output(in_transformers(copy), LAYER, X), FLOAT32)
    assert_tokens_close(MoE.from_pretrained(copy, LAYER)(X), np.asarray(tuned), FLOAT32)
    tokenizers = map(tiny.transformers.AutoTokenizer.from_pretrained, (name, copy))
    chat = [{"role": "user", "content": "Hello"}]
    first, second = (tokenizer.apply_chat_template(chat) for tokenizer in tokenizers)
    assert first == second
