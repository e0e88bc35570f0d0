"""Stacked blocks, and padding."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from support.blocks import SIZES, assert_trees_close, make, tokens, with_trained_adapters
from support.implementations import make_mesh
from support.tolerance import assert_same_bits, assert_tokens_close

import jax_megamoe as mm
from jax_megamoe import linen
from jax_megamoe.layers.moe import apply_moe

FLOAT32 = (1e-5, 1e-5)
PARTS = {"use_bias": True, "shared_intermediate": 64, "bias_init": nnx.initializers.normal(0.5)}
ONLY_SHARED = tuple((f"shared_{name}", "int8") for name in ("gate", "up", "down"))
long = pytest.mark.long


@jax.jit
def by_index(block, x):
    layers = jnp.arange(block.config.num_layers)
    return lax.scan(lambda x, i: (x + block(x, layer=i), None), x, layers)[0]


def one_by_one(block, x):
    config = dataclasses.replace(block.config, num_layers=None, mesh=None, axis_name=None)
    config = dataclasses.replace(config, tensor_axis=None, fsdp_axis=None)
    state = jax.device_get(nnx.to_pure_dict(nnx.state(block)))
    for i in range(block.config.num_layers):
        x = x + apply_moe(config, {key: array[i] for key, array in state.items()}, x)[0]
    return x


@pytest.mark.parametrize(
    ("options", "axes"),
    [
        ({"quantize": "int8"}, {}),
        pytest.param({"quantize": ONLY_SHARED}, {"fsdp_axis": "a"}, marks=long),
        pytest.param({"lora_rank": 2, "latent": 64}, {"axis_name": "a"}, marks=long),
        pytest.param({"norms": ("output",)}, {"tensor_axis": "a", "fsdp_axis": "b"}, marks=long),
    ],
)
def test_a_stack_is_its_layers_in_turn(options, axes):
    mesh = make_mesh("cpu", (2, 2), ("a", "b")) if axes else None
    block = with_trained_adapters(make(num_layers=3, mesh=mesh, **PARTS, **options, **axes))
    assert not np.array_equal(*np.asarray(block.router[...])[:2])
    x = jax.device_put(tokens(4), mesh and jax.NamedSharding(mesh, jax.P()))
    assert_tokens_close(by_index(block, x), one_by_one(block, tokens(4)), FLOAT32)


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": True},
        {"quantize": "mxfp4"},
        {"param_dtype": jnp.bfloat16},
        pytest.param({"quantize": True, "lora_rank": 1}, marks=long),
    ],
)
def test_a_scan_copies_no_expert(options):
    block = nnx.eval_shape(lambda: make((256, 1024, 8, 2), num_layers=4, **options))
    memory = by_index.lower(block, jnp.ones((1, 256))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8 * 256 * 1024 // 2  # one matrix of a layer, in 4 bits


def test_experts_of_another_dtype_are_cast_a_layer_at_a_time():
    options = {"num_layers": 16, "param_dtype": jnp.bfloat16, "dtype": jnp.float16}
    block = nnx.eval_shape(lambda: make((256, 256, 8, 2), **options))
    memory = by_index.lower(block, jnp.ones((1, 256))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 4


@long
@pytest.mark.parametrize("sliced", [nnx.LoRAParam, ...])
def test_a_scan_may_slice_the_state_itself(sliced):
    block, x = with_trained_adapters(make(num_layers=3, lora_rank=2, **PARTS)), tokens(4)

    @nnx.scan(
        in_axes=(
            nnx.StateAxes({sliced: 0, True: None} if sliced is not ... else {...: 0}),
            nnx.Carry,
            0,
        ),
        out_axes=nnx.Carry,
    )
    def scanned(block, x, layer):
        return x + block(x, layer=None if sliced is ... else layer)

    def gradient(f):
        return nnx.jit(nnx.grad(lambda block: jnp.sum(f(block) ** 2)))(block)

    found = gradient(lambda block: scanned(block, x, jnp.arange(3)))
    assert_trees_close(found, gradient(lambda block: by_index(block, x)))


def test_linen_stacks_too():
    module = linen.MoE(*SIZES, num_layers=3, quantize=True, use_choice_bias=True)
    variables = jax.eval_shape(lambda: module.init(jax.random.key(0), tokens(2), layer=0))
    assert {leaf.shape[0] for leaf in jax.tree.leaves(variables)} == {3}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=long)])
def test_padding_reaches_no_expert_and_no_gradient(ranks):
    mesh = make_mesh("cpu", (ranks,), ("ep",), jax.sharding.AxisType.Auto) if ranks > 1 else None
    block, x = make(mesh=mesh, use_output_bias=True, **PARTS), tokens(2, 3)
    mask = np.array([[1, 1, 0], [1, 0, 0]])
    real = mask.astype(bool)

    @nnx.jit
    @nnx.grad(has_aux=True)
    def run(block, x, mask):
        y, (ids, _, logits) = block(x, return_routing=True, mask=mask)
        return jnp.sum(y**2) + mm.load_balancing_loss(logits, ids), (y, mm.expert_counts(ids, 8))

    gradients, (y, counts) = run(block, np.where(real[..., None], x, np.nan), mask)
    wanted_gradients, (wanted, wanted_counts) = run(block, x[real], None)
    assert not np.any(np.asarray(y)[~real])
    assert_tokens_close(np.asarray(y)[real], wanted, FLOAT32)
    assert_same_bits(counts, wanted_counts)
    assert_trees_close(gradients, wanted_gradients)


@pytest.mark.parametrize(
    ("num_layers", "arguments", "error", "message"),
    [
        (3, {}, ValueError, "a stack of 3 layers: pass layer="),
        (3, {"layer": 3}, ValueError, "below the stack's 3 layers, got 3"),
        (3, {"layer": 1.0}, TypeError, "layer must be one integer"),
        (None, {"layer": 0}, ValueError, "needs a stacked block"),
        (0, {}, ValueError, "num_layers must be a positive int"),
        (None, {"mask": np.ones(3, bool)}, ValueError, r"mask has shape \(3,\)"),
        (None, {"mask": np.ones(2)}, TypeError, "mask must be a bool or integer array"),
    ],
)
def test_a_bad_call_is_named(num_layers, arguments, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: make(num_layers=num_layers)(tokens(2), **arguments))
