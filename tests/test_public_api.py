"""Pins the public signatures. A line of public_api.txt may gain a keyword, and nothing else."""

import pathlib

from support.api_reference import describe

import jax_megamoe as mm
from jax_megamoe import linen, nnx

METHODS = {
    "Experts": ["quantize"],
    "PeerWorkspace": ["for_moe", "for_matmul", "check", "close"],
    "nnx.MoE": ["from_pretrained", "save_pretrained", "save_adapters", "__call__"],
    "nnx.RowParallelLinear": ["__call__"],
    "linen.MoE": ["from_pretrained", "save_pretrained", "save_adapters", "__call__"],
    "linen.RowParallelLinear": ["__call__"],
}


def public_callables():
    names = {name: getattr(mm, name) for name in mm.__all__ if name != "compat"}
    for prefix, module in [("compat", mm.compat), ("nnx", nnx), ("linen", linen)]:
        names |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    for owner, methods in METHODS.items():
        names |= {f"{owner}.{method}": getattr(names[owner], method) for method in methods}
    del names["PeerWorkspace"]  # Made only by its two class methods.
    del names["nnx.Constant"]  # Its arguments are flax's.
    for layer in ("nnx.MoE", "nnx.RowParallelLinear"):
        names[layer] = names[layer].__init__  # nnx's metaclass hides them.
    return {name: value for name, value in names.items() if callable(value)}


def test_signatures_are_as_released():
    pinned = pathlib.Path(__file__).with_name("public_api.txt").read_text().splitlines()
    assert sorted(describe(*item) for item in public_callables().items()) == pinned
