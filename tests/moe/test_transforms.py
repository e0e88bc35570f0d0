"""mega_moe under jit, vmap and scan, in threads, and lowered for another platform."""

import concurrent.futures
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.implementations import ALL, NATIVE
from support.memory import temporary_bytes
from support.moe_cases import float_experts, fp8_experts, random_case, stack
from support.moe_formats import FORMS
from support.tolerance import assert_same_bits

import jax_megamoe as mm
from jax_megamoe.runtime import choice

everywhere = pytest.mark.parametrize("implementation", ALL)


def layer_on(implementation, **options):
    return functools.partial(mm.mega_moe, implementation=implementation, **options)


def lowered(platform, function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


@everywhere
def test_jit_and_disable_jit_agree_with_eager(implementation):
    case = random_case()
    eager = case.run(implementation)
    assert_same_bits(jax.jit(layer_on(implementation))(*case.args), eager)
    with jax.disable_jit():
        assert_same_bits(case.run(implementation), eager)


def test_the_op_is_one_primitive_with_an_abstract_evaluation():
    case = random_case()
    assert str(jax.make_jaxpr(mm.mega_moe)(*case.args)).count("= mega_moe[") == 1
    assert jax.eval_shape(mm.mega_moe, *case.args) == jax.ShapeDtypeStruct((24, 256), jnp.bfloat16)


@everywhere
def test_vmap_over_tokens_is_one_call(implementation):
    case = random_case()
    x, ids = case.x.reshape(4, 6, -1).swapaxes(0, 1), case.ids.reshape(4, 6, -1)
    mapped = jax.vmap(layer_on(implementation), in_axes=(1, 0, None, None))
    y = mapped(x, ids, case.weights[:6], case.experts)
    case.but(weights=np.tile(case.weights[:6], (4, 1))).check(y.reshape(24, -1), implementation)
    jaxpr = str(jax.make_jaxpr(mapped)(x, ids, case.weights[:6], case.experts))
    assert "scan" not in jaxpr


@everywhere
def test_vmap_over_experts_and_over_layer(implementation):
    case = random_case()
    layers = [fp8_experts(8, 256, 256, seed=seed) for seed in (0, 1)]
    call = functools.partial(layer_on(implementation), *case.args[:3])
    by_experts = jax.vmap(call)(stack(layers))
    by_layer = jax.vmap(lambda layer: call(stack(layers), layer=layer))(jnp.arange(2))
    for index, experts in enumerate(layers):
        case.but(experts=experts).check(by_experts[index], implementation)
        case.but(experts=experts).check(by_layer[index], implementation)


def scan_layers(implementation, x, ids, weights, experts):
    def step(carry, layer):
        return carry, layer_on(implementation, layer=layer)(carry, ids, weights, experts)

    return lax.scan(step, x, jnp.arange(experts.gate.shape[0]))[1]


@everywhere
def test_scan_over_stacked_layers(implementation):
    case = random_case()
    layers = [fp8_experts(8, 256, 256, seed=seed) for seed in (0, 1)]
    ys = jax.jit(functools.partial(scan_layers, implementation))(*case.args[:3], stack(layers))
    for y, experts in zip(ys, layers, strict=True):
        case.but(experts=experts).check(y, implementation)


def abstract_layer(tokens, leading, dtype=None):
    shapes = [(*leading, 512, 1024), (*leading, 512, 1024), (*leading, 1024, 512)]
    experts = mm.Experts(*(jax.ShapeDtypeStruct(shape, dtype or jnp.float32) for shape in shapes))
    x = jax.ShapeDtypeStruct((tokens, 1024), jnp.bfloat16)
    slots = [jax.ShapeDtypeStruct((tokens, 2), dtype) for dtype in (jnp.int32, jnp.float32)]
    return x, *slots, experts if dtype else jax.eval_shape(mm.Experts.quantize, experts)


@pytest.mark.parametrize(
    ("implementation", "dtype"), [*((name, None) for name in ALL[:3]), ("reference", jnp.bfloat16)]
)
def test_scan_copies_no_layer(implementation, dtype):
    one_layer = 3 * 32 * 512 * 1024
    args = abstract_layer(4, (6, 32), dtype)
    assert temporary_bytes(functools.partial(scan_layers, implementation), *args) < one_layer / 4


def test_reference_memory_follows_the_routed_rows():
    def needed(tokens, experts):
        return temporary_bytes(layer_on("reference"), *abstract_layer(tokens, (experts,)))

    few = needed(1000, 16)
    assert needed(10_000, 16) <= 11 * few
    assert needed(1000, 256) <= few


@pytest.mark.parametrize("implementation", NATIVE)
def test_calls_from_several_threads(implementation):
    cases = [random_case(seed=seed) for seed in range(8)]
    expected = [case.run(implementation) for case in cases]
    device = jnp.zeros(()).device

    def run(case):
        with jax.default_device(device):
            return case.run(implementation)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for y, wanted in zip(pool.map(run, cases * 3), expected * 3, strict=True):
            assert_same_bits(y, wanted)


@pytest.mark.parametrize("implementation", ALL[:2])
def test_strict_promotion_and_64_bit_mode(implementation):
    case = random_case(bias=True).but(shared=fp8_experts(1, 256, 64))
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        y = case.but(ids=case.ids.astype(np.int64)).run(implementation)
    case.check(y, implementation)


@pytest.mark.parametrize(("platform", "target"), [("cpu", "moe_cpu"), ("cuda", "moe_cuda")])
def test_the_platform_is_settled_at_lowering(platform, target):
    text = lowered(platform, mm.mega_moe, *random_case().args)
    assert text.count("custom_call") == 1
    assert f"@jax_megamoe_{target}" in text


def training_step(x, ids, weights, experts, **options):
    def loss(x, weights, experts):
        return (mm.mega_moe(x, ids, weights, experts, **options).astype(jnp.float32) ** 2).sum()

    return jax.grad(loss, (0, 1, 2), allow_int=True)(x, weights, experts)[
        : 3 - experts.is_quantized
    ]


@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_other_accelerators_get_xlas_grouped_products(platform):
    with warnings.catch_warnings(action="error", category=UserWarning):
        jaxpr = lowered(platform, training_step, *FORMS["bf16"].case().args)
    assert "jax_megamoe" not in jaxpr and "stablehlo.while" not in jaxpr
    assert platform == "rocm" or "chlo.ragged_dot" in jaxpr


@pytest.mark.parametrize(
    ("platform", "hidden", "reason"),
    [("cuda", 100, "multiples of 8, got 100"), ("rocm", 256, "rocm"), ("tpu", 256, "tpu")],
)
def test_a_slow_path_on_an_accelerator_warns_once(platform, hidden, reason, monkeypatch):
    monkeypatch.setattr(choice, "_warned_of", set())
    with pytest.warns(UserWarning, match=f"mega_moe falls back .*{reason}") as caught:
        for tokens in (5, 3):
            text = lowered(platform, training_step, *random_case(tokens, hidden).args)
    assert [each.category for each in caught].count(UserWarning) == 1 and "stablehlo.while" in text


def test_a_shape_that_is_not_fused_still_runs_on_the_kernels():
    with warnings.catch_warnings(action="error", category=UserWarning):
        text = lowered("cuda", mm.mega_moe, *FORMS["bf16"].case(hidden=72).args)
    assert "ragged_dot_cuda" in text and "stablehlo.while" not in text


def test_a_named_implementation_runs_or_says_why_not():
    case = random_case()
    with pytest.raises(NotImplementedError, match="runs on cuda devices, and this call is on cpu"):
        case.run("cuda")
    with pytest.raises(NotImplementedError, match="no kernel for float32 weights"):
        jax.eval_shape(layer_on("interpret"), *case.args[:3], float_experts(8, 256, 256))
