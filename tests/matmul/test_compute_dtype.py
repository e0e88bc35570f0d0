"""`compute_dtype` rounds inside the call, and gradients pass straight through that."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from support import oracle
from support.bounded import Arithmetic, Bounded
from support.dense import assert_matches
from support.implementations import NATIVE, make_mesh
from support.tolerance import assert_same_bits

import jax_megamoe as mm

FP8 = "float8_e4m3fn"
RNG = np.random.default_rng(0)
X, W, DY = (RNG.standard_normal(shape, np.float32) for shape in [(4, 256), (256, 256), (4, 256)])
BY_K = P(None, "tp"), P("tp")
OPS = {
    "matmul": (mm.matmul, (P(), P()), P()),
    "all_reduce": (functools.partial(mm.matmul_all_reduce, axis_name="tp"), BY_K, P()),
    "reduce_scatter": (functools.partial(mm.matmul_reduce_scatter, axis_name="tp"), BY_K, P("tp")),
    "all_gather": (functools.partial(mm.all_gather_matmul, axis_name="tp"), BY_K[::-1], BY_K[0]),
}


def on_two_ranks(name, **options):
    op, in_specs, out_specs = OPS[name]
    mesh = make_mesh("cpu", (2,), ("tp",), AxisType.Auto)
    call = functools.partial(op, **options)
    return jax.shard_map(call, mesh=mesh, in_specs=in_specs, out_specs=out_specs)


def rounded(matrix, dtype, role):
    rounding = getattr(oracle.ROUNDINGS[dtype], role)
    return rounding(Bounded.exactly(np.asarray(matrix, float)), Arithmetic()).value


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(function, dy, *operands):
    y, pull_back = jax.vjp(function, *operands)
    return y, *pull_back(dy)


@pytest.mark.parametrize("dtype", [FP8, "bfloat16"])
@pytest.mark.parametrize("name", OPS)
def test_the_result_and_the_gradients_are_those_of_the_rounded_factors(name, dtype):
    x, w = rounded(X, dtype, "rows"), rounded(W, dtype, "masters")
    found = with_gradients(on_two_ranks(name, compute_dtype=dtype), DY, X, W)
    assert {each.dtype.name for each in found} == {"float32"}
    assert_matches(found, (x @ w, DY @ w.T, x.T @ DY), 1e-6)


@pytest.mark.parametrize("dtype", ["int8", FP8, "float16", "float32"])
def test_quantised_weights_stay_as_they_are(dtype):
    q = mm.quantize(W, jnp.int4, (1, 32))
    w = np.asarray(mm.dequantize(q), float).T
    found = with_gradients(lambda x: mm.matmul(x, q, transpose_w=True, compute_dtype=dtype), DY, X)
    assert_matches(found, (rounded(X, dtype, "rows") @ w, DY @ w.T), 1e-6)


@pytest.mark.parametrize("implementation", NATIVE)
def test_it_gives_the_bits_of_quantising_beforehand(implementation):
    product = functools.partial(mm.matmul, implementation=implementation)
    x, w = X.astype(jnp.bfloat16), mm.quantize(W, FP8, (128, 128))
    assert_same_bits(product(x, W, compute_dtype=FP8), product(mm.quantize(x, FP8, (1, 128)), w))


def test_a_quantised_x_is_rounded_again_only_to_another_dtype():
    x = mm.quantize(X, FP8, (1, 32))
    product = functools.partial(mm.matmul, x, W, out_dtype=jnp.float32)
    values = np.asarray(mm.dequantize(x), float)
    assert_matches(product(compute_dtype=FP8), values @ rounded(W, FP8, "masters"), 1e-6)
    wanted = rounded(values, "bfloat16", "rows") @ rounded(W, "bfloat16", "masters")
    assert_matches(product(compute_dtype=jnp.bfloat16), wanted, 1e-6)


def test_a_float32_master_gets_a_gradient_that_float16_cannot_hold():
    x, dy = np.full((4, 16), 1e3, np.float16), np.full((4, 16), 1e3, np.float16)
    product = functools.partial(mm.matmul, x, compute_dtype=jnp.float16)
    assert_same_bits(with_gradients(product, dy, W[:16, :16])[1], np.full((16, 16), 4e6, "float32"))


def test_second_derivatives_pass_straight_through_too():
    def dx(w):
        return jax.grad(lambda x: (mm.matmul(x, w, compute_dtype=FP8) * DY).sum())(X)

    assert_matches(jax.jit(lambda w: jax.jvp(dx, (w,), (w.T,))[1])(W), DY @ W.astype(float), 1e-6)


def test_vmap_rounds_each_matrix_by_itself():
    product = functools.partial(mm.matmul, compute_dtype=FP8)
    found = jax.jit(jax.vmap(product, (None, 0)))(X, np.stack([W, 1024 * W]))
    assert_matches(list(found), [product(X, W), 1024 * product(X, W)], 1e-6)


def test_x_is_gathered_in_8_bits_for_both_passes():
    call = on_two_ranks("all_gather", compute_dtype=FP8)
    text = with_gradients.lower(call, DY, X, W).compile().as_text()
    assert set(re.findall(r"= (\w+\[[\d,]*\])\S* all-gather\(", text)) == {"u8[4,256]", "f32[4,2]"}


@pytest.mark.parametrize("name", ["all_reduce", "reduce_scatter"])
def test_float16_partial_results_may_leave_its_range(name):
    x, w = np.full((2, 2), 256, np.float16), np.array([[300], [-298]], np.float16)
    assert_same_bits(jax.jit(on_two_ranks(name))(x, w), np.full((2, 1), 512, np.float16))


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e5m2, "fp8"])
def test_another_dtype_is_refused(dtype):
    with pytest.raises(ValueError, match=r"compute_dtype must be None or one of .* a float w"):
        mm.matmul(X, W, compute_dtype=dtype)
