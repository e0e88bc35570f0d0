"""What equal bits in any batch rest on, as far as XLA:GPU's program shows it."""

import re

import jax
import jax.numpy as jnp
import pytest
from support import h100

from jax_megamoe.layers.moe import MoEConfig
from jax_megamoe.layers.moe.router import Tokens

CONFIG = MoEConfig(2048, 768, 256, 10, renormalize=False, norms=("router",), logit_cap=30.0)
STATE = {
    "router": jax.ShapeDtypeStruct((2048, 256), jnp.float32),
    "router_norm": jax.ShapeDtypeStruct((2048,), jnp.float32),
}


@pytest.mark.parametrize("num_tokens", [1, 4096])
def test_xla_chooses_neither_a_product_nor_the_order_of_a_sum(num_tokens):
    def route(state, x):
        return CONFIG.route(state, x, Tokens(x, None, None))[0]

    x = jax.ShapeDtypeStruct((num_tokens, 2048), jnp.bfloat16)
    program = h100.compile_for_one(route, STATE, x)
    assert program.kernel_calls == 1 and not program.xlas_products

    instructions = {step.instruction.name: step.instruction for step in program.steps}

    def operands(instruction):
        names = re.findall(r"%([\w.-]+)", instruction.rest.split(")")[0])
        return [instructions[name] for name in names]

    additions = [s for s in program.steps if s.instruction.opcode == "add"]
    sums = [s.inside[-1] for s in additions if s.inside and s.inside[-1].opcode == "reduce"]
    assert {operands(each)[0].results[0].size // each.results[0].size for each in sums} == {2}
    of_floats = [s.instruction for s in additions if s.instruction.results[0].dtype == "f32"]
    assert "multiply" not in {term.opcode for each in of_floats for term in operands(each)}

    inexact = [s for s in program.steps if s.instruction.opcode in ("exponential", "tanh", "sqrt")]
    assert inexact and not any("__triton" in outer.rest for s in inexact for outer in s.inside)
