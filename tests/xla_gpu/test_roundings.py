"""XLA:GPU may delete a narrowing cast that a widening one follows. Ours must all survive."""

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct
from support import h100

import jax_megamoe as mm

X = ShapeDtypeStruct((1024, 4096), jnp.float32)
NARROW = {"f8e4m3fn": jnp.float8_e4m3fn, "f8e5m2": jnp.float8_e5m2, "f4e2m1fn": jnp.float4_e2m1fn}
HALVES = {"bf16": jnp.bfloat16, "f16": jnp.float16}


def rounds_to(program, name):
    bits = {"bf16": "exponent_bits=8, mantissa_bits=7"}.get(name, "no other form")
    return program.roundings(name) + sum(bits in step.instruction.rest for step in program.steps)


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize(
    "there_and_back",
    [
        lambda x, dtype: mm.dequantize(mm.quantize(x, dtype, (1, 32))),
        lambda x, dtype: mm.quantize(x, dtype, (1, 32)).qvalue.astype(jnp.float32),
        lambda x, dtype: mm.dequantize(mm.QArray(x.astype(dtype), jnp.ones((1, 1)))),
    ],
    ids=["dequantize", "a plain cast of the codes", "codes from a plain cast"],
)
def test_codes_are_rounded(name, there_and_back):
    assert rounds_to(h100.compile_for_one(lambda x: there_and_back(x, NARROW[name]), X), name)


def test_a_bfloat16_scale_is_rounded_before_it_divides():
    def codes(x):
        return mm.quantize(x, jnp.int8, (1, 32), scale_dtype=jnp.bfloat16).qvalue

    assert rounds_to(h100.compile_for_one(codes, X), "bf16")


@pytest.mark.parametrize("name", HALVES)
@pytest.mark.parametrize(
    "op",
    [
        lambda x: mm.quantize(x, jnp.int8, (1, 32)).qvalue,
        lambda x: mm.matmul(x, jnp.eye(4096), out_dtype=jnp.float32, implementation="reference"),
    ],
    ids=["quantize", "matmul"],
)
def test_an_operand_keeps_the_rounding_that_its_caller_gave_it(name, op):
    assert rounds_to(h100.compile_for_one(lambda x: op(x.astype(HALVES[name])), X), name)


@pytest.mark.parametrize("backward", [False, True], ids=["reference", "backward pass"])
def test_the_layer_in_jnp_rounds_its_tokens_its_intermediate_and_its_weights(backward):
    def layer(x, ids, weights, gate):
        experts = mm.Experts(gate, 2 * gate, 3 * gate.mT)
        options = {"implementation": "reference", "compute_dtype": jnp.float8_e4m3fn}
        return mm.mega_moe(x, ids, weights, experts, **options).sum()

    routing = (ShapeDtypeStruct((1024, 4), dtype) for dtype in (jnp.int32, jnp.float32))
    gate = ShapeDtypeStruct((8, 512, 4096), jnp.float32)
    program = h100.compile_for_one(
        jax.grad(layer, (0, 2)) if backward else layer, X, *routing, gate
    )
    assert rounds_to(program, "f8e4m3fn") >= 2 + 3
    assert backward or rounds_to(program, "bf16")  # Down's results, which only the forward needs.
