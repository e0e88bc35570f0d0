"""The reference on a GPU, where XLA compiles it with other roundings than on a CPU."""

import jax
import pytest
from support.implementations import PLATFORMS
from support.matmul_cases import F32, Case

import jax_megamoe as mm


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    "form", ["bf16", "int4 weights in groups of 64", "int8", "e4m3 in blocks", "mxfp4"]
)
def test_each_kind_of_format(platform, form):
    case = Case.random(form, 21, 272, 144, terms="bias")
    got = jax.jit(
        lambda x, w, bias: mm.matmul(x, w, bias=bias, out_dtype=F32, implementation="reference")
    )(case.x, case.w, case.bias)
    assert got.devices() == {jax.devices(platform)[0]}
    case.assert_matches(got, "reference")
