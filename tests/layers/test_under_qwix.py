"""qwix replaces the products of the modules that its rules match, and cannot replace ours."""

import jax
import pytest
from flax import nnx
from support.blocks import SIZES, make, tokens
from support.tolerance import assert_same_bits

from jax_megamoe import linen
from jax_megamoe.nnx import RowParallelLinear

qwix = pytest.importorskip("qwix")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix")

X = tokens(4)
LAYERS = {"MoE": make, "RowParallelLinear": lambda: RowParallelLinear(128, 8, rngs=nnx.Rngs(0))}
PROVIDERS = {
    "adapters": lambda path: qwix.LoraProvider(module_path=path, rank=2, alpha=1.0),
    "training": lambda path: qwix.QtProvider([rule(path)]),
    "weights": lambda path: qwix.PtqProvider([rule(path)]),
}


def rule(path):
    return qwix.QuantizationRule(module_path=path, weight_qtype="int8")


class Model(nnx.Module):
    def __init__(self, layer):
        self.dense, self.ours = nnx.Linear(128, 128, rngs=nnx.Rngs(0)), layer

    def __call__(self, x):
        return self.ours(self.dense(x))


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_rule_that_matches_a_layer_is_refused(name, provider):
    model = Model(LAYERS[name]())
    model(X)  # Now no product of ours would be traced again.
    with pytest.raises(ValueError, match=r"module_path.*lora_rank"):
        qwix.quantize_model(model, PROVIDERS[provider](".*"), X, rngs=nnx.Rngs(0))
    module = getattr(linen, name)(*SIZES[: 4 if name == "MoE" else 2])
    with pytest.raises(ValueError, match=r"module_path.*lora_rank"):
        module = qwix.quantize_model(module, PROVIDERS[provider](".*"))
        jax.eval_shape(module.init, jax.random.key(0), X)


@pytest.mark.parametrize("name", LAYERS)
def test_a_rule_for_the_rest_of_the_model_works(name):
    model = Model(LAYERS[name]())
    adapted = qwix.apply_lora_to_model(model, PROVIDERS["adapters"]("dense"), X, rngs=nnx.Rngs(0))
    assert list(nnx.state(adapted, nnx.LoRAParam)) == ["dense"]
    assert_same_bits(adapted(X), model(X))
