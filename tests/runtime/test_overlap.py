"""No kernel works in place, so a handler refuses a result that lies on an operand."""

import functools

import jax
import jax.numpy as jnp
import pytest
from support.moe_cases import random_case

import jax_megamoe as mm


@pytest.fixture(autouse=True)
def first_result_on_first_operand(monkeypatch):
    in_place = functools.partial(jax.ffi.ffi_call, input_output_aliases={0: 0})
    monkeypatch.setattr(jax.ffi, "ffi_call", in_place)
    yield
    jax.clear_caches()


@pytest.mark.parametrize("implementation", ["cpu", "interpret"])
def test_the_layer_refuses(implementation):
    with pytest.raises(Exception, match="no kernel works in place"):
        jax.block_until_ready(random_case(7).run(implementation))


def test_the_product_refuses():
    x = jnp.ones((48, 48), jnp.bfloat16)
    with pytest.raises(Exception, match="no kernel works in place"):
        mm.matmul(x, 2 * x, implementation="interpret").block_until_ready()
