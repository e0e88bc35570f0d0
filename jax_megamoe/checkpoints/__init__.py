"""MoE blocks from Hugging Face checkpoints, without PyTorch. Needs `jax_megamoe[checkpoints]`."""

from jax_megamoe.checkpoints import layouts
from jax_megamoe.checkpoints.checkpoint import Checkpoint
from jax_megamoe.checkpoints.families import (
    FAMILIES,
    Derived,
    Family,
    Key,
    Modules,
    register_family,
)
from jax_megamoe.checkpoints.load import load_moe
from jax_megamoe.checkpoints.save import save_adapters, save_moe
from jax_megamoe.layers.moe import experts_of

__all__ = [
    "FAMILIES",
    "Checkpoint",
    "Derived",
    "Family",
    "Key",
    "Modules",
    "experts_of",
    "layouts",
    "load_moe",
    "register_family",
    "save_adapters",
    "save_moe",
]
