"""`exchange=` in both layers, and what a block on many ranks does with few tokens."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import P
from jax.sharding import AxisType
from support.blocks import SIZES, assert_trees_close, make, tokens, with_trained_adapters
from support.implementations import make_mesh
from support.tolerance import assert_tokens_close

import jax_megamoe as mm
from jax_megamoe import linen

TWO_HOPS = ("all_to_all", "all_gather")
FULL = {"shared_intermediate": 64, "use_bias": True, "lora_rank": 2, "lora_matrices": ("down",)}
long = pytest.mark.long


@jax.jit
def scanned_with_gradients(block, x, mask):
    graph, params, rest = nnx.split(block, nnx.Param, ...)

    def run(params, x):
        def step(x, layer):
            return x + nnx.merge(graph, params, rest)(x, layer=layer, mask=mask), None

        return jax.lax.scan(step, x, jnp.arange(2))[0]

    y, pull_back = jax.vjp(run, params, x)
    return y, pull_back(y)


@pytest.fixture(scope="module")
def on_one_device():
    x, mask = tokens(16), np.arange(16) % 5 > 0
    block = with_trained_adapters(make(num_layers=2, **FULL))
    return x, mask, scanned_with_gradients(block, x, mask)


@pytest.mark.parametrize(
    ("axis_type", "names", "spec", "options"),
    [
        (
            AxisType.Explicit,
            "host ep tp",
            P(("host", "ep")),
            {"axis_name": ("host", "ep"), "exchange": TWO_HOPS, "tensor_axis": "tp"},
        ),
        pytest.param(
            AxisType.Auto,
            "data fsdp ep",
            P(("data", "fsdp", "ep")),
            {"axis_name": "ep", "exchange": "all_to_all", "fsdp_axis": "fsdp"},
            marks=long,
        ),
        pytest.param(
            AxisType.Explicit,
            "host ep",
            P("host"),
            {"axis_name": ("host", "ep"), "exchange": "all_to_all"},
            marks=long,
        ),
    ],
)
def test_a_scanned_stack_matches_one_device(on_one_device, axis_type, names, spec, options):
    x, mask, wanted = on_one_device
    mesh = make_mesh("cpu", (2,) * len(names.split()), tuple(names.split()), axis_type)
    with jax.set_mesh(mesh):
        block = with_trained_adapters(make(num_layers=2, mesh=mesh, **FULL, **options))
        found = scanned_with_gradients(block, *jax.device_put((x, mask), spec))
    assert_trees_close(found, wanted)


def test_linen_is_initialised_outside_the_callers_shard_map_and_trains_inside():
    mesh, axes, x = (
        make_mesh("cpu", (2, 2), ("host", "ep"), AxisType.Auto),
        ("host", "ep"),
        tokens(8),
    )
    module = linen.MoE(*SIZES, axis_name=axes, exchange=TWO_HOPS)
    variables = module.init(jax.random.key(0), x)
    in_specs = nn.get_partition_spec(variables), P(axes)
    sharded = jax.shard_map(module.apply, mesh=mesh, in_specs=in_specs, out_specs=P(axes))

    def gradients(apply):
        return jax.jit(jax.grad(lambda own: jnp.sum(apply(own, x) ** 2)))(nn.unbox(variables))

    assert "all_to_all over ('host',)" in str(mm.explain(sharded, variables, x))
    assert_trees_close(gradients(sharded), gradients(linen.MoE(*SIZES).apply))


@pytest.mark.parametrize("count", [pytest.param(16, marks=long), 1])
def test_a_workspace_takes_the_last_hop_of_a_placed_block(count):
    mesh, x = make_mesh("cpu", (2, 2), ("host", "ep"), AxisType.Auto), tokens(count)
    with mm.PeerWorkspace.for_moe(mesh, "ep", max_tokens=4, hidden=128, top_k=2) as workspace:
        run = {"exchange": TWO_HOPS, "workspace": workspace, "implementation": "interpret"}
        block = make(quantize=True, mesh=mesh, axis_name=("host", "ep"), num_places=12, **run)
        assert "through the workspace" in str(mm.explain(block, x))
        y = block(x).block_until_ready()
        workspace.check()
    assert_tokens_close(y, make(quantize=True)(x), (0.02, 0.05))


@pytest.mark.parametrize(
    ("count", "exchanged"), [(1, set()), (2, {("host",)}), (10, {("host", "ep")})]
)
def test_few_tokens_are_not_padded_out_to_every_rank(count, exchanged):
    mesh, x = make_mesh("cpu", (2, 4), ("host", "ep"), AxisType.Auto), tokens(count)
    block = make(mesh=mesh, axis_name=("host", "ep"), exchange="all_to_all", shared_intermediate=64)
    found = re.findall(r"all_to_all over \((.*?)\)", str(mm.explain(block, x)))
    assert {tuple(re.findall(r"\w+", axes)) for axes in found} == exchanged
    assert_trees_close(block(x), make(shared_intermediate=64)(x))


@pytest.mark.parametrize(
    ("exchange", "message"),
    [
        ("ring", 'exchange must be "all_gather", "all_to_all", None'),
        (TWO_HOPS, r"one entry for each axis of axis_name=\('ep',\)"),
    ],
)
def test_a_bad_exchange_is_named_before_any_weight_is_drawn(exchange, message):
    with pytest.raises(ValueError, match=message):
        make(axis_name="ep", exchange=exchange)
    with pytest.raises(ValueError, match=message):
        linen.MoE(*SIZES, axis_name="ep", exchange=exchange).init(jax.random.key(0), tokens(2))
