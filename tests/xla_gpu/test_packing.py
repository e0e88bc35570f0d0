"""The kernels read 4-bit arrays as XLA:GPU packs them."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import h100


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.float4_e2m1fn])
def test_the_second_of_two_codes_is_in_the_high_bits(dtype, tmp_path):
    second = jax.jit(lambda codes: lax.bitcast_convert_type(codes[1], jnp.uint4).astype(jnp.int32))
    codes = h100.placed(jax.ShapeDtypeStruct((2,), dtype), jax.P(), h100.mesh())
    second.lower(codes).compile({"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": ".*"})
    ptx = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
    assert re.search(r"shr\.u\d+\s+%\w+, %\w+, 4;", ptx)
