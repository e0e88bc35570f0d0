"""Wrote the files beside it, with the package as commit 0ad896e has it. Never write them anew.

Each holds a layer's options, its linen variables, its inputs and the result that it gave.
"""

import pathlib

import jax
import numpy as np
from flax import serialization

import jax_megamoe as mm
from jax_megamoe import linen

# 40 features make two groups of 32, the second of them short.
MOE = {"hidden": 40, "intermediate": 2, "num_experts": 2, "top_k": 2}
LINEAR = {"in_features": 40, "out_features": 3}
FORMATS = ("mxfp4", "int4", "int8", "mxfp8", "nvfp4", "int4_1x16_f16_zp", "e5m2_allxall_f32")
NORMS = ("router", "routed_input", "routed_output", "shared_input", "shared_output", "output")
LAYERS = {f"linear_{name}": ("RowParallelLinear", LINEAR | {"quantize": name}) for name in FORMATS}
LAYERS["moe_stack"] = (
    "MoE",
    MOE
    | {"quantize": "int4", "num_layers": 2, "lora_rank": 1, "lora_alpha": 3.0}
    | {"shared_intermediate": 1, "num_shared": 2, "shared_weighting": "sigmoid"}
    | {"identity_experts": 1, "use_expert_scale": True, "use_global_scale": True},
)
LAYERS["moe_parts"] = (
    "MoE",
    MOE
    | {"quantize": (("up", "nvfp4"), ("down", "nvfp4")), "gated": False, "norms": NORMS}
    | {"latent": 4, "use_latent_bias": True, "use_output_bias": True, "use_router_bias": True}
    | {"shared_intermediate": 2, "shared_weighting": "joint"},
)


def moved(array, rng):
    """So that no entry is all zeros or all ones."""
    return array + rng.normal(0, 0.1, array.shape).astype(array.dtype)


if __name__ == "__main__":
    for name, (kind, options) in LAYERS.items():
        rng = np.random.default_rng(0)
        inputs = {"x": rng.standard_normal((2, 40), np.float32)}
        inputs |= {"layer": 1} if "num_layers" in options else {}
        activation = {} if options.get("gated", True) else {"activation": mm.ReLU2()}
        module = getattr(linen, kind)(**options, **activation, implementation="reference")
        variables = module.init(jax.random.key(0), **inputs)
        variables["params"] = {key: moved(a, rng) for key, a in variables["params"].items()}
        for key, zeros in variables["constants"].items():
            if key.endswith("zero_point"):
                variables["constants"][key] = rng.integers(-2, 3, zeros.shape).astype(zeros.dtype)
        y = module.apply(variables, **inputs)
        # As text, since msgpack has no tuples.
        saved = {"kind": kind, "options": repr(options), "variables": variables, "inputs": inputs}
        path = pathlib.Path(__file__).with_name(f"{name}.msgpack")
        path.write_bytes(serialization.msgpack_serialize(saved | {"y": y}))
