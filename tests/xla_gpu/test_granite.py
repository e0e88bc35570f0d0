"""The whole example model, compiled for one H100 and for eight."""

import pathlib

import jax
import jax.numpy as jnp
import pytest
from support import h100
from support.hlo import Program

import jax_megamoe as mm

# The newest jax may come before a flax that imports on it.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
MoE = pytest.importorskip("jax_megamoe.nnx").MoE

LAYERS, HIDDEN, INTERMEDIATE, EXPERTS, VOCABULARY = 24, 1024, 512, 32, 49155


@pytest.fixture
def granite(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[2] / "examples")
    import granite

    return granite


def shapes_of_the_1b_model(granite, mesh, format):
    def dense(name, *shape):
        return mm.quantize(jnp.zeros(shape), granite.dense_format(name, format))

    def make():
        layers = {
            "attention_norm": jnp.zeros((LAYERS, HIDDEN)),
            "qkv": dense("qkv", LAYERS, 2 * HIDDEN, HIDDEN),
            "out": dense("out", LAYERS, HIDDEN, HIDDEN),
            "moe_norm": jnp.zeros((LAYERS, HIDDEN)),
        }
        settings = granite.Settings(16, 8, 8, 1e-6, 1.5e6, 12.0, 1 / 64, 0.22, 6.0, VOCABULARY)
        embedding = dense("embedding", VOCABULARY + -VOCABULARY % 16, HIDDEN)
        weights = embedding, jnp.zeros(HIDDEN), layers
        moe = MoE(
            *(HIDDEN, INTERMEDIATE, EXPERTS, 8),
            num_layers=LAYERS,
            quantize=format != "bf16" and format,
            param_dtype=jnp.bfloat16,
            compute_dtype=None if format == "fp8" else jnp.bfloat16,
            mesh=mesh if mesh.size > 1 else None,
            rngs=nnx.Rngs(0),
        )
        model = granite.Granite(*weights, moe, settings)
        return model, granite.empty_cache(model, 512)

    model, cache = jax.eval_shape(make)
    return h100.placed((model, cache), (granite._specs(model), jax.P()), mesh)


@pytest.mark.parametrize(("format", "ranks"), [("fp8", 1), ("fp8", 8), ("int4", 1), ("bf16", 1)])
@pytest.mark.parametrize("step", ["prefill", "decode"])
def test_each_layer_is_one_call_on_the_experts_as_they_lie(granite, step, format, ranks):
    mesh = h100.mesh(ranks, granite.EXPERT_AXIS)
    model, cache = shapes_of_the_1b_model(granite, mesh, format)
    if step == "prefill":
        lowered = granite._prefill.lower(model, cache, jax.ShapeDtypeStruct((64,), jnp.int32))
    else:
        lowered = granite._decode.lower(model, cache, jax.ShapeDtypeStruct((1,), jnp.int32), 64)
    program = Program(lowered.compile())

    # A layer's two dense matrices, its router and its experts. A new token also meets the layer's
    # keys and values, and the embedding.
    assert program.kernel_calls == (6 * LAYERS + 1 if step == "decode" else 4 * LAYERS)
    assert not program.host_waits
    assert program.collectives == ["all-reduce"] * (ranks > 1)
    written = program.arrays_written(at_least=INTERMEDIATE * HIDDEN)
    assert not [a for a in written if sorted(a.shape[-2:]) == [INTERMEDIATE, HIDDEN]]
    assert program.temporary_bytes <= program.kernel_bytes + (24 << 20)
