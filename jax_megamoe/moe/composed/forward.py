"""The forward pass on one rank."""

import jax.numpy as jnp
import numpy as np

from jax_megamoe.moe.callables import activate
from jax_megamoe.moe.composed.branch import Branch, branches
from jax_megamoe.moe.composed.projection import Rows
from jax_megamoe.moe.slots import Slots
from jax_megamoe.moe.turns import Sums, Work
from jax_megamoe.runtime.rows import as_rows


def forward(work: Work) -> Sums:
    """For experts that are in the arithmetic already. `by_token` is y, `[T, H]`."""
    operands, options, _ = work

    def run(branch: Branch, slots: Slots) -> Sums:
        *inward, down = branch.projections(slots).values()
        rows = branch.rows_of(branch.tokens.x, slots)
        if not options.gives_y:
            return Sums(kept=tuple(projection(rows, branch.dtype) for projection in inward))
        inputs = [projection(rows, np.dtype(jnp.float32)) for projection in inward]
        intermediate = activate(options.activation, operands.activation_arguments, inputs)
        rows = Rows.of(as_rows(intermediate, options.arithmetic.rows), branch.dtype)
        y = slots.sum_by_token(down(rows, options.arithmetic.results), branch.tokens.weights)
        kept = tuple(each.astype(branch.dtype) for each in inputs) if options.gives_kept else None
        return Sums(y, kept=kept)

    found = [b.sum_over_chunks(run) for b in branches(operands, options, not options.gives_y)]
    routed, *shared = (sums.by_token for sums in found)
    y = sum(shared, routed).astype(options.out_dtype) if options.gives_y else None
    return Sums(y, kept=tuple(sums.kept for sums in found) if options.gives_kept else None)
