"""Moving a layer's experts to new places, on H100s."""

import jax
import jax.numpy as jnp
import pytest
from support import h100

from jax_megamoe.layers.moe import moving


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.int4])
def test_a_stack_moves_with_temporaries_of_little_more_than_a_ranks_part(dtype):
    """Eight layers of one of DeepSeek-V3's matrices, with a spare place on each of eight ranks."""
    sharding = jax.NamedSharding(h100.mesh(8), jax.P(None, "ranks"))
    stack = jax.ShapeDtypeStruct((8, 264, 2048, 7168), dtype, sharding=sharding)
    plan = h100.placed(jax.ShapeDtypeStruct((8, 264), jnp.int32), jax.P(), h100.mesh(8))
    compiled = moving._moved_on_mesh.lower(sharding, stack, plan, plan).compile()
    assert "all-gather" not in compiled.as_text()
    memory, codes_of_a_layer = compiled.memory_analysis(), 33 * 2048 * 7168
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes + 2.1 * codes_of_a_layer
