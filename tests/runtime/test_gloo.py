"""In a job of CPU processes nothing calls a reduce-scatter, since gloo's corrupts large chunks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from support.exchanges import assert_close, small_case
from support.implementations import make_mesh

import jax_megamoe as mm
from jax_megamoe.runtime import axes

BOTH = ("host", "ep")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def the_layer(mesh):
    x, ids, weights, experts = small_case(16).args

    def layer(x, ids, weights, experts):
        return mm.mega_moe(x, ids, weights, experts, axis_name=BOTH, exchange="all_gather")

    mapped = jax.shard_map(layer, mesh=mesh, in_specs=P(BOTH), out_specs=P(BOTH))
    return lambda x, weights: mapped(x, ids, weights, experts), (x, weights)


def two_matmuls(mesh):
    def block(x, up, down):
        wide = mm.all_gather_matmul(x, up, BOTH, gather_axis=1)
        return mm.matmul_reduce_scatter(wide, down, BOTH, scatter_axis=1)

    specs = P(None, BOTH), P(None, BOTH), P(BOTH)
    mapped = jax.shard_map(block, mesh=mesh, in_specs=specs, out_specs=P(None, BOTH))
    return mapped, (normal(3, 8, 16), normal(16, 32), normal(32, 16))


def gathered_weights(mesh):
    linen = pytest.importorskip("jax_megamoe.linen")
    module, x = linen.MoE(64, 64, 2, 2, mesh=mesh, fsdp_axis="ep"), normal(8, 64)
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: normal(*leaf.shape) / 8, shapes)
    return lambda variables: module.apply(variables, x), (variables,)


def over_an_axis_of_vmap(mesh):
    def there_and_back(x):
        return axes.psum_scatter(jnp.sin(axes.all_gather(x, ("v",), 1)) * x.sum(), ("v",), 1)

    return jax.vmap(there_and_back, axis_name="v"), (normal(2, 3, 4),)


def with_gradients(make, mesh):
    function, args = make(mesh)

    def run(*args):
        y, pull_back = jax.vjp(function, *args)
        return y, pull_back(jnp.cos(y))

    lowered = jax.jit(run).lower(*args)
    return lowered.as_text(), lowered.compile()(*args)


@pytest.mark.parametrize("make", [the_layer, two_matmuls, gathered_weights, over_an_axis_of_vmap])
def test_an_all_to_all_takes_its_place(make, monkeypatch, request, quick_compilation):
    mesh = make_mesh("cpu", (2, 2), BOTH, AxisType.Auto)
    text, expected = with_gradients(make, mesh)
    assert "stablehlo.reduce_scatter" in text or make is over_an_axis_of_vmap

    # What was traced outside a job must not serve within one, nor the other way round.
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    text, found = with_gradients(make, mesh)
    assert "stablehlo.reduce_scatter" not in text
    assert_close(found, expected)
