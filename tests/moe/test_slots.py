"""The sort of slots into groups."""

import jax
import numpy as np
import pytest

from jax_megamoe.moe.slots import Slots


@pytest.mark.parametrize("groups", [5, 2**18 - 1, 2**18])
def test_a_group_keeps_its_tokens_in_order(groups):
    """With 2**18 groups, a key and its place no longer fit in one integer."""
    rng = np.random.default_rng(0)
    ids = rng.choice(np.int32([0, 3, groups - 1]), (1000, 8))
    used = rng.random(ids.shape) < 0.9
    order = np.argsort(np.where(used, ids, groups).ravel(), stable=True)[: used.sum()]

    @jax.jit
    def rows(ids, used):
        slots = Slots(ids, used, groups, len(order))
        return slots.token_of_row, slots.expert_of_row

    np.testing.assert_array_equal(rows(ids, used), (order // 8, ids.ravel()[order]))
