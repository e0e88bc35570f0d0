"""What works with flax's own layers works with ours."""

import copy
import pickle

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from jax import P
from jax.sharding import AxisType
from support.blocks import SIZES, tokens
from support.implementations import make_mesh
from support.tolerance import assert_same_bits, assert_tokens_close

import jax_megamoe as mm
from jax_megamoe import linen
from jax_megamoe import nnx as our_nnx

LAYERS = pytest.mark.parametrize(
    ("name", "sizes"), [("MoE", SIZES), ("RowParallelLinear", (128, 8))]
)


@LAYERS
def test_an_inline_initialiser_compiles_nothing_anew(name, sizes, caplog):
    def module():
        return getattr(linen, name)(*sizes, kernel_init=nn.initializers.normal(0.02))

    variables = module().init(jax.random.key(0), x := tokens(2))
    with jax.log_compiles():
        module().apply(variables, x)
    assert "Compiling" not in caplog.text


@LAYERS
def test_layers_with_inline_initialisers_can_be_stacked(name, sizes):
    def layer():
        inits = {key: nnx.initializers.normal(0.02) for key in ("kernel_init", "bias_init")}
        return getattr(our_nnx, name)(*sizes, rngs=nnx.Rngs(0), **inits)

    stack = nnx.eval_shape(lambda: jax.tree.map(lambda *a: jnp.stack(a), layer(), layer()))
    assert {leaf.shape[0] for leaf in jax.tree.leaves(stack)} == {2}


@LAYERS
def test_a_layer_can_be_pickled(name, sizes):
    layer, module = getattr(our_nnx, name)(*sizes, rngs=nnx.Rngs(0)), getattr(linen, name)(*sizes)
    assert_same_bits(pickle.loads(pickle.dumps(layer))(tokens(2)), layer(tokens(2)))
    assert pickle.loads(pickle.dumps(module)) == module


def test_a_copy_shares_the_mesh_and_the_workspace():
    mesh = make_mesh("cpu", (2,), ("ep",))
    workspace = mm.PeerWorkspace.for_moe(mesh, "ep", max_tokens=4, hidden=128, top_k=2)
    block = our_nnx.MoE(*SIZES, mesh=mesh, workspace=workspace, rngs=nnx.Rngs(0))
    module = linen.MoE(*SIZES, mesh=mesh, workspace=workspace)
    twin = copy.deepcopy(block)
    assert twin.config == block.config and copy.deepcopy(module) == module
    assert twin.up is not block.up and twin.up.sharding == block.up.sharding
    assert_same_bits(twin.up[...], block.up[...])
    workspace.close()


@LAYERS
def test_vmap_over_an_explicit_axis(name, sizes):
    mesh = make_mesh("cpu", (2, 2), ("data", "ep"), AxisType.Explicit)
    with jax.set_mesh(mesh):
        layer = getattr(our_nnx, name)(*sizes, mesh=mesh, axis_name="ep", rngs=nnx.Rngs(0))
        x = jax.device_put(tokens(4, 3), P("data"))
        y = jax.vmap(layer)(x)
        assert_tokens_close(y, layer(x), (1e-5, 1e-5))
