"""The MoE block is made of parts, and its config only gathers them."""

import dataclasses
import graphlib
import inspect
import pathlib
import re

import pytest
from support.blocks import SIZES

from jax_megamoe import linen, nnx
from jax_megamoe.layers.linear import LinearConfig
from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.moe.norms import NORMS

ROOT = pathlib.Path(__file__).parents[2]


def names(kind):
    return [field.name for field in dataclasses.fields(kind)]


@pytest.mark.parametrize(
    ("kind", "module"), [(MoEConfig, linen.MoE), (LinearConfig, linen.RowParallelLinear)]
)
def test_each_option_is_declared_once_and_is_in_linen_and_the_docstring(kind, module):
    declared = [name for part in kind.__mro__ for name in inspect.get_annotations(part)]
    assert sorted(declared) == sorted(names(kind))
    assert names(module) == [*names(kind), "parent", "name"]
    described = re.findall(r"(?:`|^ +(?=\w+:))(\w+)", getattr(nnx, module.__name__).__doc__, re.M)
    assert set(declared) - set(described) <= {"origin"}


def test_weights_are_drawn_in_the_order_of_earlier_releases():
    """Each takes the next key, so another order would change what a seed gives."""
    switches = {name: True for name in names(MoEConfig) if name.startswith("use_")}
    sizes = dict.fromkeys(["hash_vocab_size", "shared_intermediate", "latent", "lora_rank"], 2)
    config = MoEConfig(*SIZES, **switches, **sizes, shared_weighting="sigmoid", norms=NORMS)
    wanted = """
        router router_bias choice_bias hash_table router_norm expert_scale global_scale
        shared_router gate gate_bias up up_bias down down_bias shared_gate shared_gate_bias
        shared_up shared_up_bias shared_down shared_down_bias to_latent to_latent_bias from_latent
        from_latent_bias output_bias routed_input_norm routed_output_norm shared_input_norm
        shared_output_norm output_norm gate_lora_a gate_lora_b up_lora_a up_lora_b down_lora_a
        down_lora_b
    """
    assert [weight.name for weight in config.weights()] == wanted.split()


def test_imports_go_one_way():
    imports = {}
    for path in (ROOT / "jax_megamoe/layers").rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        imports[name] = re.findall(r"^ *from (jax_megamoe[\w.]*) import", path.read_text(), re.M)
    graphlib.TopologicalSorter(imports).prepare()  # It raises on a circle.
    for name, others in imports.items():
        assert "jax_megamoe" not in others, name
        assert ".moe" in name or not any(".moe" in other for other in others), name
