"""A block whose experts lie in the places of a plan is still the model that it was."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx, serialization
from jax import P
from jax.sharding import AxisType, NamedSharding
from support.blocks import assert_trees_close, make, tokens, with_trained_adapters
from support.implementations import make_mesh
from support.tolerance import assert_same_bits

from jax_megamoe import linen
from jax_megamoe.layers.moe import moving

SIZES = (128, 32, 4, 2)
FULL = {"use_bias": True, "bias_init": nnx.initializers.normal(0.5), "lora_rank": 2}
PLAN, OTHER = np.array([3, 0, 1, 2, 0, 3]), np.array([2, 2, 1, 0, 3, 2])
X = tokens(8)
long = pytest.mark.long


def arrays_of(block):
    return nnx.to_pure_dict(nnx.state(block))


def assert_same(actual, wanted):
    jax.tree.map(assert_same_bits, actual, wanted)


def variables_of(block):
    params, constants = map(nnx.to_pure_dict, nnx.state(block, nnx.Param, ...))
    return {"params": params, "constants": constants}


def placed(block, plan=PLAN):
    block = nnx.clone(block)
    block.place(plan)
    return block


@pytest.fixture(scope="module")
def model():
    """Float experts with biases and adapters on one device. Tests leave it unchanged."""
    return with_trained_adapters(make(SIZES, **FULL, lora_matrices=("up",)))


@jax.jit
def over_layers(block, x):
    """As examples/granite.py does: adapters are sliced by the scan, and the rest stays stacked."""
    graph, adapters, rest = nnx.split(block, nnx.LoRAParam, ...)

    def step(_, each):
        return None, nnx.merge(graph, each[1], rest)(x, return_routing=True, layer=each[0])

    return jax.lax.scan(step, None, (jnp.arange(2), adapters))[1]


@pytest.mark.parametrize(
    ("axis_type", "names", "options"),
    [
        (AxisType.Explicit, ("ep", "tp"), {"quantize": "int4", "tensor_axis": "tp"}),
        pytest.param(AxisType.Auto, ("ep", "fsdp"), {"fsdp_axis": "fsdp"}, marks=long),
        pytest.param(AxisType.Auto, ("data", "ep"), {"quantize": "nvfp4"}, marks=long),
    ],
)
def test_a_stack_on_a_mesh_is_placed_again_with_no_compilation(axis_type, names, options, caplog):
    mesh = make_mesh("cpu", (2, 2), names, axis_type)
    options = options | FULL | {"shared_intermediate": 64, "identity_experts": 1, "num_layers": 2}
    block = make((128, 64, 4, 2), mesh=mesh, axis_name="ep", lora_matrices=("down",), **options)
    block, x = with_trained_adapters(block), jax.device_put(X, NamedSharding(mesh, P("ep")))
    before, experts, wanted = arrays_of(block), (block.experts, block.lora), over_layers(block, x)

    block.place([PLAN, OTHER])
    assert_trees_close(over_layers(block, x), wanted)
    with jax.log_compiles():
        block.place([OTHER, PLAN])
        found = over_layers(block, x)
    assert "Compiling" not in caplog.text
    assert_trees_close(found, wanted)
    assert_same_bits(found[1].topk_ids, wanted[1].topk_ids)
    assert_same_bits(
        np.asarray(block.placed_up_bias[...])[0], np.asarray(before["up_bias"])[0, OTHER]
    )
    assert block.placed_up_bias[...].addressable_data(0).shape[1] == 3

    assert_same((block.experts, block.lora), experts)
    block.place(None)
    assert_same(arrays_of(block), before)


def test_no_rank_holds_all_experts_while_they_move():
    sharding = NamedSharding(make_mesh("cpu", (8,), ("ep",)), P(None, "ep"))
    stack = jax.ShapeDtypeStruct((4, 64, 32, 128), jnp.float8_e4m3fn, sharding=sharding)
    plan = np.zeros((4, 64), np.int32)
    compiled = moving._moved_on_mesh.lower(sharding, stack, plan, plan).compile()
    assert "all-gather" not in compiled.as_text() and "all-reduce" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < stack.size / 4


def test_linen_places_and_keeps_the_structure_of_init():
    mesh = make_mesh("cpu", (2,), ("ep",), AxisType.Auto)
    module, key = linen.MoE(*SIZES, mesh=mesh), jax.random.key(0)
    wanted, variables = module.init_with_output(key, X)
    moved, own = module.place(variables, PLAN)
    assert moved.num_places == 6 and module.num_places is None
    assert_trees_close(moved.apply(own, X), wanted)

    y, fresh = moved.init_with_output(key, X)
    assert_trees_close(y, wanted)
    assert jax.tree.structure(own) == jax.tree.structure(fresh)
    assert_same(moved.place(own, None)[1], variables)
    assert_same(module.place(nn.unbox(variables), PLAN)[1], nn.unbox(own))


@long
def test_arrays_that_the_caller_sharded_stay_so():
    mesh = make_mesh("cpu", (2,), ("ep",), AxisType.Auto)
    module = linen.MoE(*SIZES, axis_name="ep")
    wanted, variables = module.init_with_output(jax.random.key(0), X)
    module, variables = module.place(
        jax.device_put(variables, nn.get_sharding(variables, mesh)), PLAN
    )
    assert variables["params"]["placed_up"].value.addressable_data(0).shape == (3, 32, 128)
    in_specs = nn.get_partition_spec(variables), P("ep")
    apply = jax.shard_map(module.apply, mesh=mesh, in_specs=in_specs, out_specs=P("ep"))
    assert_trees_close(jax.jit(apply)(variables, X), wanted)


def test_quantizing_and_placing_commute(model):
    first, second = placed(model), nnx.clone(model)
    for format in ("int8", False):
        first.quantize(format)
        second.quantize(format)
        assert_same(arrays_of(first), arrays_of(placed(second)))


def test_a_new_plan_reaches_whoever_holds_the_variables(model):
    block = placed(model)
    graph, state = nnx.split(block)
    block.place(OTHER)
    assert_same(arrays_of(nnx.merge(graph, state)), arrays_of(placed(model, OTHER)))


def test_saved_state_opens_only_as_a_placed_layer(model, tmp_path):
    block, options = placed(model, [3, 0, 1, 2]), FULL | {"lora_matrices": ("up",)}
    graph, target = nnx.split(make(SIZES, **options, num_places=4))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(block))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "state", target))
        with pytest.raises(ValueError, match="placed_"):
            checkpointer.restore(tmp_path / "state", nnx.state(model))
    assert_same((restored.experts, restored.lora), (model.experts, model.lora))

    saved = serialization.to_bytes(variables_of(block))
    variables = serialization.from_bytes(variables_of(restored), saved)
    y = linen.MoE(*SIZES, **options, num_places=4).apply(variables, X)
    assert_trees_close(y, model(X))
    with pytest.raises(ValueError, match="keys do not match"):
        serialization.from_bytes(variables_of(model), saved)
    with pytest.raises(ValueError, match="a layer with num_places=None would ignore"):
        linen.MoE(*SIZES, **options).apply(variables, X)
    nnx.update(block, nnx.state(model, nnx.LoRAParam))
    with pytest.raises(ValueError, match="'up_lora_a', which a layer with num_places=4 would"):
        block(X)


@pytest.mark.parametrize("kind", [nnx.LoRAParam, nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))])
def test_parameters_of_another_plan_give_no_wrong_result(model, kind):
    block = placed(model)
    nnx.update(block, nnx.state(placed(model, OTHER), kind))
    assert np.isnan(block(X)).all()
    for use in (lambda: block.place(None), lambda: block.experts, block.quantize):
        with pytest.raises(ValueError, match="placed by another plan"):
            use()


def test_a_cast_of_the_parameters_keeps_a_plan_of_many_experts():
    block = make((8, 8, 300, 2))
    block.place(plan := np.arange(300)[::-1])
    nnx.update(block, jax.tree.map(lambda a: a.astype("bfloat16"), nnx.state(block, nnx.Param)))
    np.testing.assert_array_equal(block.config.checked_plan(arrays_of(block)), plan)


def loss(block):
    return jnp.sum(block(X) ** 2)


@pytest.mark.parametrize("kind", [nnx.Param, nnx.LoRAParam, nnx.PathContains("placed_up_bias")])
@pytest.mark.parametrize("f", [loss, lambda b: b.experts.up_bias.sum() + b.lora.up[0].sum()])
def test_what_is_placed_is_not_trained(model, kind, f):
    with pytest.raises(TypeError, match=r"call place\(None\) first"):
        nnx.eval_shape(nnx.grad(f, argnums=nnx.DiffState(0, kind)), placed(model))


@long
def test_the_router_of_placed_quantised_experts_trains():
    block, gradient = make(SIZES, quantize="int8"), nnx.jit(nnx.grad(loss))
    assert_trees_close(gradient(placed(block)), gradient(block))


@pytest.mark.parametrize(
    ("plan", "error", "message"),
    [
        ([0, 1, 1, 3], ValueError, r"no place for experts \[2\]"),
        ([0, 1, 2, 3, 4, 0], ValueError, "names expert 4"),
        ([0, 1, 2, 3, 2**32, 0], ValueError, "names expert 4294967296"),
        ([0, 1, 2, 3, 0], ValueError, "num_places=5 must be a multiple of 2"),
        ([PLAN, PLAN], ValueError, r"shape \[places\]; got \(2, 6\)"),
        (PLAN / 1, TypeError, "must be integers"),
    ],
)
def test_a_bad_plan_leaves_the_layer_as_it_was(plan, error, message):
    block = make(SIZES, mesh=make_mesh("cpu", (2,), ("ep",), AxisType.Auto))
    before = arrays_of(block)
    with pytest.raises(error, match=message):
        block.place(plan)
    assert block.config.num_places is None
    assert_same(arrays_of(block), before)


def test_other_misuses_are_named(model):
    with pytest.raises(TypeError, match="call place outside jit"):
        nnx.eval_shape(placed, model, jnp.asarray(PLAN))
    with pytest.raises(ValueError, match="num_places must be at least num_experts=4"):
        make(SIZES, num_places=3)
    block = nnx.clone(model)
    block.config = dataclasses.replace(block.config, num_places=4)
    with pytest.raises(ValueError, match="with num_places=4 would ignore"):
        block(X)
