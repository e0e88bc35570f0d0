"""Model families as data: what their configs call our options, and their files our tensors."""

from jax_megamoe.checkpoints.families.catalogue import FAMILIES, LEFT_OUT
from jax_megamoe.checkpoints.families.family import Family
from jax_megamoe.checkpoints.families.lookup import find_family, register_family
from jax_megamoe.checkpoints.families.names import Modules
from jax_megamoe.checkpoints.families.settings import Derived, Key, ModelConfig

__all__ = [
    "FAMILIES",
    "LEFT_OUT",
    "Derived",
    "Family",
    "Key",
    "ModelConfig",
    "Modules",
    "find_family",
    "register_family",
]
