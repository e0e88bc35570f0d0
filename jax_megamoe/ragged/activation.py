"""The step of the backward pass between down and the other projections, in jnp.

The kernels do the same as the epilogue of down's input gradient.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jax_megamoe.quant.qtypes import widened
from jax_megamoe.ragged.operands import Activated, Gradients
from jax_megamoe.runtime.arguments import for_partial_sums, values
from jax_megamoe.runtime.rows import as_rows


def through_activation(
    unweighted: jax.Array, activated: Activated, num_rows: jax.Array
) -> tuple[Gradients, Any]:
    """The gradients, and that of the activation itself, which may have arrays among its leaves.

    Args:
        unweighted: float32 `[M, I]`, the intermediate's gradient before its routing weight.
        num_rows: Of all the groups. Later rows may hold anything.
    """
    dtype, weights = activated.inputs[0].dtype, activated.weights[:, None]
    in_a_group = jnp.arange(len(unweighted), dtype=jnp.int32)[:, None] < num_rows

    def masked(rows: jax.Array) -> jax.Array:
        return jnp.where(in_a_group, rows, 0)

    inputs = [widened(each) for each in activated.inputs]
    if jax.tree.leaves(activated.activation):
        # Their gradient is summed over rows, and padding may have no finite slope.
        inputs = [jnp.where(in_a_group, each, each[:1]) for each in inputs]
    exact, pull_back = jax.vjp(lambda f, inputs: f(*inputs), activated.activation, inputs)
    dactivation, dinputs = pull_back(masked(weights * unweighted))
    # Until it has its routing weight, a scaled row may be beyond float16's range.
    intermediate = widened(values(as_rows(exact, activated.rows), for_partial_sums(dtype)))
    gradients = Gradients(
        tuple(masked(each).astype(dtype) for each in dinputs),
        masked(unweighted * intermediate).sum(axis=1),
        masked(weights * intermediate).astype(dtype) if activated.wants_intermediate else None,
    )
    return gradients, dactivation
