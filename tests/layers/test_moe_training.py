"""Adapters, and the ways in which trainers split a block."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import P
from jax.sharding import AxisType, NamedSharding
from support.blocks import SIZES, assert_trees_close, make, tokens, with_trained_adapters
from support.implementations import make_mesh
from support.tolerance import assert_tokens_close

import jax_megamoe as mm
from jax_megamoe import linen

FLOAT32 = (1e-5, 1e-5)
BIASED = {
    "use_bias": True,
    "shared_intermediate": 64,
    "use_shared_bias": True,
    "bias_init": nnx.initializers.normal(0.5),
    "lora_rank": 4,
}
ADAPTERS = {f"{name}_lora_{factor}" for name in ("gate", "up", "down") for factor in "ab"}
long = pytest.mark.long


@jax.jit
def result_and_gradients(block, x):
    graph, params, rest = nnx.split(block, nnx.Param, ...)
    y, pull_back = jax.vjp(lambda params, x: nnx.merge(graph, params, rest)(x), params, x)
    return y, pull_back(y)


@pytest.mark.parametrize("quantize", [pytest.param(False, marks=long), "int4"])
def test_adapters_start_at_zero_and_add_their_scaled_product(quantize):
    block, x = make(quantize=quantize, lora_rank=4, lora_alpha=12), tokens(8)
    assert set(nnx.state(block, nnx.LoRAParam)) == ADAPTERS
    assert np.any(block.up_lora_a[...]) and not np.any(block.up_lora_b[...])

    block, merged = with_trained_adapters(block), make()
    for name in ("gate", "up", "down"):
        (a, b), matrix = getattr(block.lora, name), getattr(block.experts, name)
        getattr(merged, name)[...] = (
            mm.dequantize(matrix, "float32") if quantize else matrix
        ) + 3 * b @ a
    assert_tokens_close(block(x), merged(x), FLOAT32)


def test_linen_keeps_adapters_among_its_params():
    module = linen.MoE(*SIZES, quantize=True, lora_rank=4)
    variables = jax.eval_shape(module.init, jax.random.key(0), tokens(2))
    assert set(variables["params"]) == {"router", *ADAPTERS}


@pytest.mark.parametrize(
    ("axis_type", "axes", "spec", "options"),
    [
        (AxisType.Explicit, "ep tp fsdp", P(("fsdp", "ep"), "tp"), {}),
        pytest.param(AxisType.Auto, "ep tp fsdp", P(("fsdp", "ep")), {}, marks=long),
        pytest.param(AxisType.Auto, "data tp", P("data"), {"quantize": "int4"}, marks=long),
        pytest.param(AxisType.Explicit, "tp", P(), {"norms": ("shared_output",)}, marks=long),
        pytest.param(AxisType.Explicit, "fsdp", P(), {}, marks=long),
        pytest.param(AxisType.Auto, "data fsdp", P(("data", "fsdp")), {}, marks=long),
        pytest.param(AxisType.Explicit, "ep fsdp", P("fsdp"), {"quantize": "int8"}, marks=long),
    ],
)
def test_gradients_are_those_on_one_device(axis_type, axes, spec, options):
    x, names, options = tokens(4, 2), tuple(axes.split()), BIASED | options
    wanted = result_and_gradients(with_trained_adapters(make(**options)), x)
    mesh = make_mesh("cpu", (2,) * len(names), names, axis_type)
    roles = {"axis_name": "ep", "tensor_axis": "tp", "fsdp_axis": "fsdp"}
    split = {role: name for role, name in roles.items() if name in names}
    with jax.set_mesh(mesh):
        block = with_trained_adapters(make(mesh=mesh, **split, **options))
        assert_trees_close(result_and_gradients(block, jax.device_put(x, spec)), wanted)
    if "quantize" not in options:
        ep, tp, fsdp = map(split.get, roles)
        assert block.down.sharding.is_equivalent_to(NamedSharding(mesh, P(ep, fsdp, tp)), 3)


@pytest.mark.parametrize(
    ("options", "wire"),
    [
        ({"dtype": jnp.bfloat16}, {"bf16"}),
        ({"compute_dtype": jnp.bfloat16, "num_layers": 3}, {"bf16"}),
        ({"param_dtype": jnp.bfloat16}, {"bf16"}),
        ({"compute_dtype": jnp.float8_e4m3fn}, {"ui8"}),
    ],
)
def test_fsdp_gathers_one_layer_in_the_dtype_that_it_computes_in(options, wire):
    mesh = make_mesh("cpu", (2,), ("fsdp",), AxisType.Auto)
    module, x = linen.MoE(256, 64, 8, 2, mesh=mesh, fsdp_axis="fsdp", **options), jnp.ones((2, 256))
    layer = 1 if "num_layers" in options else None
    variables = jax.eval_shape(lambda: module.init(jax.random.key(0), x, layer=layer))
    text = jax.jit(module.apply).lower(variables, x, layer=layer).as_text()
    gathered = re.findall(r"all_gather.*-> tensor<8x(?:64x256|256x64)x(\w+)>", text)
    assert len(gathered) == 3 and set(gathered) == wire


@long
def test_fsdp_in_fp8_trains_as_one_device_does():
    options = {"sizes": (256, 64, 8, 2), "compute_dtype": jnp.float8_e4m3fn}
    x, mesh = np.tile(tokens(8), 2), make_mesh("cpu", (2,), ("fsdp",), AxisType.Auto)
    found = result_and_gradients(make(mesh=mesh, fsdp_axis="fsdp", **options), x)
    assert_trees_close(found, result_and_gradients(make(**options), x), 1e-3)


@long
@pytest.mark.parametrize("check_vma", [True, False])
def test_linen_in_the_callers_shard_map(check_vma):
    mesh, x = make_mesh("cpu", (2, 2), ("fsdp", "tp"), AxisType.Auto), tokens(8)
    module = linen.MoE(*SIZES, tensor_axis="tp", fsdp_axis="fsdp", **BIASED)
    variables = jax.jit(module.init)(jax.random.key(0), x)
    specs = (nn.get_partition_spec(variables), P("fsdp"))
    split = jax.shard_map(
        module.apply, mesh=mesh, in_specs=specs, out_specs=P("fsdp"), check_vma=check_vma
    )

    def gradient(apply, variables):
        return jax.jit(jax.grad(lambda variables: jnp.sum(apply(variables, x) ** 2)))(variables)

    wanted = gradient(linen.MoE(*SIZES, **BIASED).apply, nn.unbox(variables))
    assert_trees_close(gradient(split, variables), wanted)
    with pytest.raises(ValueError, match="tensor_axis='tp' is not bound"):
        module.apply(variables, x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_rank": -1}, "lora_rank must be a positive int"),
        ({"lora_alpha": 8}, "lora_alpha must be None, or above 0 beside a lora_rank"),
        ({"tensor_axis": "model"}, "tensor_axis='model' is not among the mesh's"),
        ({"tensor_axis": "a", "fsdp_axis": "a"}, "must name different axes"),
        ({"tensor_axis": "a", "shared_intermediate": 6}, "shared_intermediate=6 .* multiple of 4"),
        ({"tensor_axis": "a", "quantize": True}, "intermediate=64 .* whole scale blocks of 128"),
        ({"tensor_axis": "a", "quantize": "int4"}, "intermediate=64 .* whole scale blocks of 32"),
        ({"tensor_axis": "a", "quantize": "int8", "compute_dtype": "int8"}, "blocks of 128"),
        ({"fsdp_axis": "a", "compute_dtype": jnp.float8_e4m3fn}, "hidden=128 .* fsdp_axis='a' in"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        make(mesh=make_mesh("cpu", (4,), ("a",)), **options)
