"""Layers in the formats that only checkpoints bring: their state, results and memory."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from support import oracle
from support.implementations import make_mesh
from support.moe_cases import to_numpy
from support.tolerance import assert_same_bits, assert_tokens_close

import jax_megamoe as mm
from jax_megamoe import linen
from jax_megamoe.nnx import MoE, RowParallelLinear
from jax_megamoe.quant import Format, format_named, quantize_as
from jax_megamoe.quant.formats import NAMED

X = np.random.default_rng(0).standard_normal((4, 256), np.float32)

# Users' checkpoints depend on these: only ever add to them.
STATES = {
    "mxfp8": {"qvalue": "float8_e4m3fn[4, 64, 256]", "scale": "float8_e8m0fnu[4, 64, 8]"},
    "nvfp4": {
        "qvalue": "float4_e2m1fn[4, 64, 256]",
        "scale": "float8_e4m3fn[4, 64, 16]",
        "outer_scale": "float32[4, 1, 1]",
    },
    "e5m2_allxall_f32": {"qvalue": "float8_e5m2[4, 64, 256]", "scale": "float32[4, 1, 1]"},
    "int4_1x128_f16_zp": {
        "qvalue": "int4[4, 64, 256]",
        "scale": "float16[4, 64, 2]",
        "zero_point": "int4[4, 64, 2]",
    },
}


def make(quantize, **options):
    return MoE(256, 64, 4, 2, quantize=quantize, rngs=nnx.Rngs(0), **options)


def constants(quantize, **options):
    module = linen.MoE(256, 64, 4, 2, quantize=quantize, **options)
    return jax.eval_shape(module.init, jax.random.key(0), X)["constants"]


@pytest.mark.parametrize("format", STATES)
def test_names_shapes_and_dtypes(format):
    found = {
        key.removeprefix(f"up_{format}_"): f"{array.dtype}{list(array.shape)}"
        for key, array in constants(format).items()
        if key.startswith("up_")
    }
    assert found == STATES[format]


def test_a_format_has_one_set_of_keys_however_it_is_spelled():
    assert constants("e2m1_1x16_e4m3") == constants("nvfp4")
    assert constants("e4m3_128x128_f32") == constants(True)


@pytest.mark.parametrize(("format", "error"), [("nvfp4", 0.11), ("int4_1x128_f16_zp", 0.13)])
def test_a_row_parallel_layer_rounds_its_kernel_and_splits_it(format, error):
    floats = RowParallelLinear(256, 32, rngs=nnx.Rngs(0))
    mesh = make_mesh("cpu", (2,), ("tp",))
    one, two = (
        RowParallelLinear(256, 32, quantize=format, mesh=m, rngs=nnx.Rngs(0)) for m in (None, mesh)
    )
    assert np.linalg.norm(one(X) - floats(X)) < error * np.linalg.norm(floats(X))
    assert_tokens_close(two(X), one(X), (1e-5, 1e-5))


def assert_is_like(layer, wanted):
    """In its options, and in its entries' keys, kinds, metadata, shapes and dtypes."""
    assert layer.config == wanted.config
    states = (jax.tree.map(lambda a: (a.shape, a.dtype), nnx.state(one)) for one in (layer, wanted))
    found, expected = map(jax.tree.flatten, states)
    assert found == expected


def test_a_linear_layer_is_converted_from_each_format_to_the_next_and_back_to_floats():
    def linear(format):
        mesh = make_mesh("cpu", (2,), ("tp",))
        return RowParallelLinear(256, 32, quantize=format, mesh=mesh, rngs=nnx.Rngs(0))

    layer = linear(False)
    values = np.asarray(layer.kernel[...]).T
    for name in dict.fromkeys([*NAMED, *STATES]):
        layer.quantize(name)
        assert_is_like(layer, nnx.eval_shape(lambda name=name: linear(name == "fp8" or name)))
        wanted = quantize_as(values, format_named(name))
        for key, leaf in zip(layer.config.weights()[0].keys, jax.tree.leaves(wanted), strict=True):
            assert_same_bits(getattr(layer, key)[...], leaf)
        values = mm.dequantize(wanted)
    layer.quantize(False)
    assert_is_like(layer, nnx.eval_shape(lambda: linear(False)))
    assert_same_bits(layer.kernel[...], values.T)


@pytest.mark.parametrize(("first", "second"), [("int4", "nvfp4"), ("nvfp4", "int4_1x128_f16_zp")])
def test_a_quantised_stack_is_converted_as_its_experts_are(first, second):
    options = {"num_layers": 2, "mesh": make_mesh("cpu", (2,), ("ep",))}
    block = make(first, **options)
    wanted = jax.device_get(block.experts).quantize(second)
    block.quantize(second)
    assert Format.of(block.experts.up) == format_named(second)
    jax.tree.map(assert_same_bits, block.experts, wanted)
    assert_is_like(block, nnx.eval_shape(lambda: make(second, **options)))


def test_a_format_that_is_refused_leaves_the_layer_as_it_was():
    layer = RowParallelLinear(256, 32, quantize="int8", compute_dtype="int8", rngs=nnx.Rngs(0))
    wanted = layer(X)
    with pytest.raises(ValueError, match="compute_dtype must be"):
        layer.quantize("nvfp4")
    assert_same_bits(layer(X), wanted)


def test_nvfp4_beside_float_shared_experts_is_restored_onto_a_mesh_and_trains(tmp_path):
    quantize = tuple((name, "nvfp4") for name in ("gate", "up", "down"))
    block, mesh = make(quantize, shared_intermediate=64), make_mesh("cpu", (2,), ("ep",))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(block))
        checkpointer.wait_until_finished()
        target = make(
            quantize, shared_intermediate=64, mesh=mesh, kernel_init=nnx.initializers.ones
        )
        nnx.update(target, checkpointer.restore(tmp_path / "state", nnx.state(target)))
    jax.tree.map(assert_same_bits, target.experts, block.experts)

    def by_tokens(experts):
        routing = block(X, return_routing=True)[1][:2]
        return jax.grad(lambda x: mm.mega_moe(x, *routing, experts).sum())(X)

    is_matrix = lambda node: isinstance(node, mm.QArray)  # noqa: E731
    floats = jax.tree.map(mm.dequantize, block.experts, is_leaf=is_matrix)
    assert_tokens_close(by_tokens(block.experts), by_tokens(floats), (1e-5, 1e-5))


@pytest.mark.parametrize("implementation", ["cpu", "interpret"])
@pytest.mark.parametrize(
    "format", ["mxfp8", "e4m3_1xall_bf16", "int4_1x128_f32", "int8_1x128_f16", "int8_allxall_f32"]
)
def test_the_kernels_take_these_formats(format, implementation):
    rng = np.random.default_rng(1)
    weights = rng.standard_normal((3, 2, 256, 256), np.float32) * rng.uniform(0.02, 0.1, (256, 1))
    experts = mm.Experts(*weights.astype(np.float32)).quantize(format)
    arguments = (
        X.astype(jnp.bfloat16),
        np.int32([[0], [1], [1], [0]]),
        np.ones((4, 1), "f4"),
        experts,
    )
    y = mm.mega_moe(*arguments, implementation=implementation)
    assert_tokens_close(
        y, oracle.moe(np.float32(arguments[0]), *to_numpy(arguments[1:])), (0.01, 0.01)
    )


@pytest.mark.parametrize("implementation", [None, "interpret"])
@pytest.mark.parametrize("format", ["nvfp4", "int4_1x128_f16_zp"])
def test_a_layer_and_its_gradient_reach_the_kernels(format, implementation):
    x, kernel = X.astype(jnp.bfloat16), implementation or "cpu"
    block, reference = (
        make(format, shared_intermediate=128, implementation=name)
        for name in (implementation, "reference")
    )
    forward = jax.jit(lambda x: block(x)).lower(x).as_text()
    backward = jax.jit(jax.grad(lambda x: block(x).sum())).lower(x).as_text()
    assert forward.count(f"moe_{kernel}") == 1 and f"ragged_dot_{kernel}" in backward
    assert "stablehlo.while" not in forward + backward  # As the reference has, over the experts.
    assert_tokens_close(block(x), reference(x), (0.01, 0.01))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "e4m3_1xall_bf16", "int4_1x128_f16_zp"])
def test_a_call_widens_neither_all_the_codes_nor_all_the_scales(format):
    module = linen.MoE(256, 256, 512, 2, quantize=format)
    variables = jax.eval_shape(module.init, jax.random.key(0), X)
    memory = jax.jit(module.apply).lower(variables, X).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "stored"}, "only from_pretrained takes that"),
        ({"quantize": "int4_0x32_f32"}, "got 'int4_0x32_f32'"),
        ({"quantize": {"gate": "int4"}}, r"tuple of \(kernel, format\) pairs"),
        ({"quantize": (("gate", "int5"),)}, "got 'int5'"),
        ({"quantize": (("router", "int4"),)}, r"\['router'\], which are not among"),
        ({"quantize": (("gate", "int4"),)}, r"all of \['gate', 'up', 'down'\] or none"),
        ({"quantize": "nvfp4", "compute_dtype": jnp.int8}, "compute_dtype must be"),
    ],
)
def test_bad_formats_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)
