"""`update_from`: a trainer's weights go into a layer that serves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh
from support.blocks import assert_trees_close, tokens
from support.implementations import make_mesh
from support.tolerance import assert_same_bits

import jax_megamoe as mm
from jax_megamoe import linen
from jax_megamoe.nnx import MoE, RowParallelLinear

SIZES, X = (128, 64, 4, 2), tokens(4)
LORA = {"lora_rank": 2, "lora_alpha": 6, "lora_matrices": ("up",)}
serve = jax.jit(lambda block, **options: block(X, **options))


def block_of(seed, sizes=SIZES, **options):
    """Every entry is random, and nothing is compiled to draw it."""
    graph, state = nnx.split(nnx.eval_shape(lambda: MoE(*sizes, **options, rngs=nnx.Rngs(0))))
    block, rng = nnx.merge(graph, state), np.random.default_rng(seed)
    for key, spec in block.config.specs().items():
        entry, mesh = getattr(block, key), block.config.mesh
        values = rng.normal(0, 0.1, entry.shape).astype(entry.dtype)
        entry.set_value(jax.device_put(values, mesh and jax.NamedSharding(mesh, spec)))
    return block


def arrays_of(block):
    return jax.device_get(nnx.to_pure_dict(nnx.state(block)))


def assert_same(actual, wanted):
    jax.tree.map(assert_same_bits, actual, wanted)


def test_a_placed_stack_on_other_devices_takes_everything_and_compiles_nothing(caplog):
    model = {"num_layers": 2, "shared_intermediate": 64, "use_choice_bias": True, "use_bias": True}
    ranks = make_mesh("cpu", (2, 2), ("fsdp", "tp"))
    trainers = [
        block_of(seed, mesh=ranks, fsdp_axis="fsdp", tensor_axis="tp", **model) for seed in (1, 2)
    ]
    others = Mesh(jax.devices("cpu")[6:], ("ep",), (AxisType.Auto,))
    server, plans = (
        block_of(0, mesh=others, quantize="fp8", **model),
        [[3, 0, 1, 2, 0, 3], [2, 2, 1, 0, 3, 2]],
    )
    server.place(plans)
    serve(server, layer=1)
    with jax.set_mesh(ranks):
        server.update_from(trainers[0])
    with jax.log_compiles():
        with jax.set_mesh(ranks):
            server.update_from(trainers[1])
        y = serve(server, layer=1)
    assert "Compiling" not in caplog.text
    assert y.sharding.device_set == set(others.devices)

    wanted = block_of(2, **model)
    wanted.quantize("fp8")
    assert server.placement[...].tolist() == plans
    server.place(None)
    assert_same(arrays_of(server), arrays_of(wanted))


@pytest.mark.parametrize("mesh", [None, (2,)])
def test_a_layer_with_no_mesh_compiles_nothing_and_shares_no_buffer(mesh, caplog):
    server = block_of(0, quantize="int4", param_dtype=jnp.bfloat16, router_dtype=jnp.float32)
    trainer = block_of(1, mesh=mesh and make_mesh("cpu", mesh, ("ep",)))
    serve(server)
    server.update_from(trainer)
    router = np.array(trainer.router[...])
    for array in jax.tree.leaves(trainer):  # as a step that donates them does
        array.delete()
    with jax.log_compiles():
        y = serve(server)
    assert "Compiling" not in caplog.text and np.isfinite(y).all()
    assert_same_bits(server.router[...], router)


def test_a_layer_on_the_trainers_mesh_shares_no_buffer():
    mesh = make_mesh("cpu", (2,), ("ep",))
    server, trainer = block_of(0, mesh=mesh), block_of(1, mesh=mesh)
    server.update_from(trainer)
    jax.jit(lambda state: jax.tree.map(jnp.negative, state), donate_argnums=0)(trainer)
    assert_same(arrays_of(server), arrays_of(block_of(1)))


@pytest.mark.parametrize("base", [False, "int8"])
def test_adapters_are_merged_into_a_layer_that_has_none(base):
    trainer, server = block_of(1, **LORA), block_of(0)
    trainer.quantize(base)
    server.update_from(trainer)
    (a, b), up = trainer.lora.up, trainer.experts.up
    assert_trees_close(server.up[...], (mm.dequantize(up) if base else up) + 3 * b @ a)


def test_adapters_and_codes_are_copied_into_a_layer_that_has_both():
    trainer, server = (block_of(seed, quantize="int8", **LORA) for seed in (1, 0))
    wanted = arrays_of(trainer)
    trainer.place([3, 1, 0, 2])
    server.update_from(trainer)
    assert_same(arrays_of(server), wanted)


def test_a_linear_layer_takes_floats_too():
    trainer = RowParallelLinear(64, 16, bias_init=nnx.initializers.normal(), rngs=nnx.Rngs(1))
    mesh = make_mesh("cpu", (2,), ("tp",))
    server = RowParallelLinear(64, 16, quantize="int4", mesh=mesh, rngs=nnx.Rngs(0))
    server.update_from(trainer)
    trainer.quantize("int4")
    assert_same(arrays_of(server), arrays_of(trainer))


def test_linen_gives_variables_of_the_same_structure():
    floats = block_of(1)
    server = linen.MoE(*SIZES, quantize="int8", mesh=make_mesh("cpu", (2,), ("ep",)))
    before = jax.jit(server.init)(jax.random.key(0), X)
    after = server.update_from(before, linen.MoE(*SIZES), {"params": arrays_of(floats)})
    assert jax.tree.structure(after) == jax.tree.structure(before)
    floats.quantize("int8")
    found = {key: box.value for held in after.values() for key, box in held.items()}
    assert_same(found, arrays_of(floats))
    with pytest.raises(TypeError, match="source must be a MoE; got RowParallelLinear"):
        server.update_from(before, linen.RowParallelLinear(4, 4), {})


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({}, {"use_output_bias": True}, "only the source has 'output_bias'"),
        (LORA, {}, "only this layer has 'up_lora_a'"),
        (LORA, LORA | {"lora_alpha": 2}, "scales its adapters by 1.0, and this layer by 3.0"),
        ({}, {"sizes": (128, 32, 4, 2)}, r"'gate' has shape \(4, 32, 128\), and this layer's"),
        ({}, {"num_layers": 2}, r"'router' has shape \(2, 128, 4\)"),
    ],
)
def test_another_model_is_refused_and_changes_nothing(ours, theirs, message):
    server = block_of(0, quantize="int8", **ours)
    before = arrays_of(server)
    with pytest.raises(ValueError, match=message):
        server.update_from(block_of(1, **theirs))
    assert_same(arrays_of(server), before)


def test_other_misuses_are_named():
    server = block_of(0)
    with pytest.raises(TypeError, match="source must be a MoE; got State"):
        server.update_from(nnx.state(server))
    with pytest.raises(TypeError, match="call it outside jit"):
        jax.eval_shape(server.update_from, server)
