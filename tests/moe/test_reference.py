"""The reference on each platform, since XLA compiles it anew for each, with other roundings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import tolerance
from support.implementations import PLATFORMS
from support.moe_cases import float_experts, fp8_experts, random_case

import jax_megamoe as mm

pytestmark = pytest.mark.parametrize("platform", PLATFORMS)


def run(case, platform):
    options = {"activation": case.activation, "compute_dtype": case.compute_dtype}
    layer = jax.jit(
        lambda shared, *args: mm.mega_moe(
            *args, shared=shared, implementation="reference", **options
        )
    )
    y = layer(case.shared, *case.args)
    assert y.devices() == {jax.devices(platform)[0]}
    return y


@pytest.mark.parametrize(
    ("dtype", "activation"),
    [(jnp.bfloat16, mm.SwiGLU()), (jnp.float16, mm.GeGLU()), (jnp.float32, mm.SiTU())],
)
def test_fp8_experts(platform, dtype, activation):
    case = random_case(70, 192, 320, dtype=dtype, bias=True)
    case = case.but(shared=fp8_experts(1, 192, 64), activation=activation)
    case.ids[:3, 0] = [-1, 8, -(2**31)]
    case.check(run(case, platform), tolerance.reference_on(platform))


def test_weights_that_are_quantised_inside_the_call(platform):
    case = random_case(dtype=np.float32)
    case = case.but(experts=float_experts(8, 256, 256), compute_dtype=jnp.float8_e4m3fn)
    case.check(run(case, platform), tolerance.reference_on(platform))


def test_float_experts_are_multiplied_in_full_float32(platform):
    case = random_case(dtype=np.float32).but(experts=float_experts(8, 256, 256, bias=True))
    y = run(case, platform)
    case.check(y, tolerance.reference_on(platform))
    tolerance.assert_tokens_close(y, case.expected(), (1e-6, 1e-5))
