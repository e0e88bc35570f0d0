"""Wrote the files beside it, with the package as commit d982b1c has it. Never write them anew.

Each holds a layer's options, its linen variables, its inputs and the result that it gave.
"""

import pathlib

import jax
import numpy as np
from flax import serialization

from jax_megamoe import linen

# 136 features make two scale blocks, the second of them short.
MOE = {
    "hidden": 136,
    "intermediate": 2,
    "num_experts": 2,
    "top_k": 2,
    "shared_intermediate": 1,
    "hash_vocab_size": 3,
    "use_bias": True,
    "use_shared_bias": True,
    "use_router_bias": True,
    "use_choice_bias": True,
}
LINEAR = {"in_features": 136, "out_features": 3}
LAYERS = {
    "moe_float": ("MoE", MOE | {"hidden": 8}),
    "moe_fp8": ("MoE", MOE | {"quantize": True}),
    "linear_float": ("RowParallelLinear", LINEAR | {"in_features": 8}),
    "linear_fp8": ("RowParallelLinear", LINEAR | {"quantize": True}),
}

if __name__ == "__main__":
    for name, (kind, options) in LAYERS.items():
        width = options.get("hidden") or options["in_features"]
        inputs = {"x": np.random.default_rng(0).standard_normal((2, width), np.float32)}
        inputs |= {"token_ids": np.array([2, 0], np.int32)} if kind == "MoE" else {}
        bias_init = jax.nn.initializers.normal(0.5)
        module = getattr(linen, kind)(**options, bias_init=bias_init, implementation="reference")
        y, variables = module.init_with_output(jax.random.key(0), **inputs)
        saved = {"kind": kind, "options": options, "variables": variables, "inputs": inputs, "y": y}
        path = pathlib.Path(__file__).with_name(f"{name}.msgpack")
        path.write_bytes(serialization.msgpack_serialize(saved))
