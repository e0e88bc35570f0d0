"""What all parts of an MoE block know: its sizes, and those of a stack of blocks."""

from dataclasses import field
from typing import NamedTuple

from jax import Array

from jax_megamoe.layers.base import LayerConfig, frozen
from jax_megamoe.layers.state import Arrays
from jax_megamoe.runtime.axes import Axes


@frozen
class Part(LayerConfig):
    """A part has options, their check, `Weight`s and a step. It reads only its bases' options."""

    hidden: int = field(kw_only=False)
    intermediate: int = field(kw_only=False)
    num_experts: int = field(kw_only=False)
    top_k: int = field(kw_only=False)
    num_layers: int | None = None  # Stacks this many blocks, of which a call's `layer` picks one.

    def check(self) -> None:
        super().check()
        self.check_sizes("hidden", "intermediate", "num_experts", "num_layers")


class Rank(NamedTuple):
    """What one rank has in a call, besides its tokens."""

    arrays: Arrays  # One layer's state. Stacks of experts and of routers are read where they lie.
    layer: Array | None
    unsplit: Axes  # The experts' axes along which the ranks have yet to share out their tokens.
