"""The RMS norms that some models put inside their MoE block."""

import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import ones
from jax.typing import DTypeLike

from jax_megamoe.layers.base import frozen, is_number, optional
from jax_megamoe.layers.moe.part import Part
from jax_megamoe.layers.state import Arrays, Weight
from jax_megamoe.runtime.repeatable import in_float32, ordered_sum, rounded, scaled

NORMS = ("router", "routed_input", "routed_output", "shared_input", "shared_output", "output")


@frozen
class Norms(Part):
    norms: tuple[str, ...] = optional((), on=NORMS)  # The places that have one, each with a scale.
    norm_eps: float = 1e-6  # Above 0, since a token with no expert has a result of zeros.

    def check(self) -> None:
        super().check()
        are_known = isinstance(self.norms, tuple) and set(self.norms) <= set(NORMS)
        self.require(are_known, "norms", f"a tuple of some of {NORMS}")
        self.require(is_number(self.norm_eps, above=0), "norm_eps", "above 0")

    def norm_weights(self) -> list[Weight]:
        """All but the router's, which has the router's dtype."""
        places = (place for place in NORMS if place in self.norms and place != "router")
        return [Weight(f"{place}_norm", (self.hidden,), self.param_dtype, ones) for place in places]

    def normed(self, arrays: Arrays, place: str, x: Array, dtype: DTypeLike | None = None) -> Array:
        """`x` through the norm at `place`, or unchanged if the block has none there.

        The norm works in float32. Its result has `dtype`, or else that of `x`.
        """
        if place not in self.norms:
            return x
        wide = in_float32(x)
        mean_square = scaled(ordered_sum(wide * wide), 1 / self.hidden)
        # Not rsqrt, which XLA:CPU approximates with other instructions for each width of vector.
        wide = scaled(wide, 1 / rounded(jnp.sqrt(mean_square + self.norm_eps)))
        return rounded(scaled(wide, arrays[f"{place}_norm"]).astype(dtype or x.dtype))
