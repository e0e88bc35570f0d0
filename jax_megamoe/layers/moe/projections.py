"""The projections to and from the routed experts' latent features, and the bias on the result."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_megamoe.dense.projection import project
from jax_megamoe.layers.base import frozen, optional
from jax_megamoe.layers.moe.part import Part
from jax_megamoe.layers.state import Arrays, Weight
from jax_megamoe.runtime.repeatable import rounded


@frozen
class Projections(Part):
    latent: int | None = optional(None, on=1)  # Routed experts work on this many features.
    use_latent_bias: bool = False
    use_output_bias: bool = False

    @property
    def routed_features(self) -> int:
        """The width of a routed expert's input and result."""
        return self.latent or self.hidden

    def check(self) -> None:
        super().check()
        self.check_sizes("latent")
        if self.use_latent_bias and not self.latent:
            raise ValueError("use_latent_bias needs latent, the width between the projections")

    def projection_weights(self) -> list[Weight]:
        hidden, dtype, weights = self.hidden, self.param_dtype, []
        if latent := self.latent:
            for name, shape in [("to_latent", (hidden, latent)), ("from_latent", (latent, hidden))]:
                weights += [Weight(name, shape, dtype, self.kernel_init)]
                if self.use_latent_bias:
                    weights += [Weight(f"{name}_bias", shape[1:], dtype, self.bias_init)]
        if self.use_output_bias:
            weights += [Weight("output_bias", (hidden,), dtype, self.bias_init)]
        return weights


def projected(
    arrays: Arrays,
    name: str,
    x: Array,
    implementation: str | None = None,
    dtype: DTypeLike | None = None,
    layer: Array | None = None,
) -> Array:
    """`x` times the matrix of that name, plus its bias, as far as the block has them.

    Both are taken in `dtype`, or else in that of `x`. `layer` picks from a stack of matrices.
    """
    dtype = jnp.dtype(dtype or x.dtype)
    if (matrix := arrays.get(name)) is not None:
        # A float32 product takes a narrower matrix as it is.
        matrix = matrix if dtype == jnp.float32 else matrix.astype(dtype)
        x = project(x, matrix, dtype, implementation, layer if matrix.ndim == 3 else None)
    if (bias := arrays.get(f"{name}_bias")) is not None:
        bias = rounded(rounded(bias).astype(dtype))
        x = rounded(rounded(x) + lax.broadcast_to_rank(bias, x.ndim))
    return x
