"""On a rank with fewer experts than a token has slots, one slot for each expert is enough.

Buffers are sized for the slots, so this keeps them near the rows that the rank really has.
"""

import jax.numpy as jnp

from jax_megamoe.moe.turns import Step, Sums, Work


def with_merged_slots(step: Step, work: Work) -> Sums:
    """The slots that name one expert become one, with the sum of their weights."""
    tokens = work.operands.tokens
    experts = jnp.arange(work.operands.experts.num_experts, dtype=jnp.int32)[None, :]
    names = tokens.ids[:, :, None] == experts[None]  # [T, K, E]
    ids = jnp.where(names.any(axis=1), experts, -1)
    weights = jnp.where(names, tokens.weights[:, :, None], 0).sum(axis=1)

    sums = step(work.on(tokens._replace(ids=ids, weights=weights), work.dy))
    if work.dy is None or sums.by_token.weights is None:
        return sums
    dweights = jnp.where(names, sums.by_token.weights[:, None, :], 0).sum(axis=2)
    return sums._replace(by_token=sums.by_token._replace(weights=dweights))
