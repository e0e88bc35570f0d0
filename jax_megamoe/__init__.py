"""Mixture-of-experts, grouped matmul and matmul-with-collective kernels for JAX."""

from jax_megamoe import compat
from jax_megamoe.autotuning import autotune
from jax_megamoe.dense.api import (
    all_gather_matmul,
    matmul,
    matmul_all_reduce,
    matmul_reduce_scatter,
)
from jax_megamoe.explanation import explain
from jax_megamoe.moe.activations import GeGLU, ReLU2, SiTU, SwiGLU
from jax_megamoe.moe.api import mega_moe
from jax_megamoe.moe.balance import expert_counts, load_balancing_loss
from jax_megamoe.moe.experts import Experts
from jax_megamoe.moe.lora import LoRA
from jax_megamoe.moe.planning import place_experts
from jax_megamoe.moe.routing import route
from jax_megamoe.quant import QArray, dequantize, partition_specs, quantize
from jax_megamoe.ragged.api import ragged_dot
from jax_megamoe.runtime.workspace import PeerWorkspace

__all__ = [
    "Experts",
    "GeGLU",
    "LoRA",
    "PeerWorkspace",
    "QArray",
    "ReLU2",
    "SiTU",
    "SwiGLU",
    "all_gather_matmul",
    "autotune",
    "compat",
    "dequantize",
    "expert_counts",
    "explain",
    "load_balancing_loss",
    "matmul",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "mega_moe",
    "partition_specs",
    "place_experts",
    "quantize",
    "ragged_dot",
    "route",
]
