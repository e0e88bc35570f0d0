"""The forward pass on one rank."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_megamoe.moe.callables import activate
from jax_megamoe.moe.composed.branch import Branch, branches
from jax_megamoe.moe.composed.projection import Rows
from jax_megamoe.moe.operands import Operands, Options
from jax_megamoe.moe.slots import Slots
from jax_megamoe.runtime.rows import as_rows


def forward(operands: Operands, options: Options) -> jax.Array:
    """`[T, H]`, for experts that are in the arithmetic already."""

    def run(branch: Branch, slots: Slots) -> jax.Array:
        *inward, down = branch.projections(slots).values()
        rows = branch.rows_of(branch.tokens.x, slots)
        inputs = [projection(rows, np.dtype(jnp.float32)) for projection in inward]
        intermediate = activate(options.activation, operands.activation_arguments, inputs)
        rows = Rows.of(as_rows(intermediate, options.arithmetic.rows), branch.dtype)
        results = down(rows, options.arithmetic.results)
        return slots.sum_by_token(results, branch.tokens.weights)

    routed, *shared = (branch.sum_over_chunks(run) for branch in branches(operands, options))
    return sum(shared, routed).astype(options.out_dtype)
