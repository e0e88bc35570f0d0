"""The mixture-of-experts block: a router, routed experts and shared experts."""

from jax_megamoe.layers.moe.block import apply_moe
from jax_megamoe.layers.moe.config import MoEConfig
from jax_megamoe.layers.moe.experts import experts_of, lora_of
from jax_megamoe.layers.moe.router import Routing

__all__ = ["MoEConfig", "Routing", "apply_moe", "experts_of", "lora_of"]
