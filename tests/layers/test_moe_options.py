"""The options that only some models need, in layers that are drawn, sharded and trained.

tests/checkpoints/test_every_model.py holds each to transformers' result, on one device.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.implementations import SM90, make_mesh
from support.tolerance import assert_same_bits, assert_tokens_close

import jax_megamoe as mm
from jax_megamoe import linen
from jax_megamoe.layers.moe.norms import NORMS
from jax_megamoe.nnx import MoE

SIZES = (128, 64, 8, 2)
X = np.random.default_rng(0).standard_normal((2, 4, 128), np.float32)
FLOAT32 = (1e-5, 1e-5)

ONE_CALL = {
    "shared_intermediate": 64,
    "num_shared": 2,
    "shared_weighting": "sigmoid",
    "shared_scale": 0.5,
    "identity_experts": 4,
    "logit_cap": 2.0,
    "use_expert_scale": True,
    "use_global_scale": True,  # Ahead of a norm, its gradient would be only rounding.
    "use_output_bias": True,
}
TWO_CALLS = {
    "gated": False,
    "activation": mm.ReLU2(),
    "latent": 64,
    "use_latent_bias": True,
    "weigh_inputs": True,
    "shared_intermediate": 192,
    "shared_weighting": "joint",
    "norms": NORMS,
}
EACH = pytest.mark.parametrize("options", [ONE_CALL, TWO_CALLS], ids=["one call", "two calls"])


def make(**options):
    return MoE(*SIZES, rngs=nnx.Rngs(0), **options)


@nnx.jit
def result_and_gradients(block, x):
    return block(x), nnx.grad(lambda block: jnp.sum(block(x) * X))(block)


@EACH
def test_a_mesh_gives_one_devices_result_and_gradients(options):
    wanted, wanted_gradients = result_and_gradients(make(**options), X)
    mesh = make_mesh("cpu", (2, 2), ("data", "ep"))
    with jax.set_mesh(mesh):
        block = make(mesh=mesh, axis_name="ep", **options)
        y, gradients = result_and_gradients(block, jax.device_put(X, jax.P("data", "ep")))
    assert_tokens_close(y, wanted, FLOAT32)
    for name, gradient in gradients.items():
        want = np.asarray(wanted_gradients[name][...])
        assert np.linalg.norm(np.asarray(gradient[...]) - want) < 1e-4 * np.linalg.norm(want), name


@pytest.mark.parametrize(
    ("options", "entries"),
    [
        (
            ONE_CALL,
            {
                "router": (128, 12),
                "expert_scale": (12,),
                "global_scale": (1,),
                "shared_router": (128, 2),
                "output_bias": (128,),
                **dict.fromkeys(["gate", "up"], (8, 64, 128)),
                "down": (8, 128, 64),
                **dict.fromkeys(["shared_gate", "shared_up"], (2, 64, 128)),
                "shared_down": (2, 128, 64),
            },
        ),
        (
            TWO_CALLS,
            {
                "router": (128, 9),
                **dict.fromkeys(["up", "down"], (8, 64, 64)),
                "shared_up": (1, 192, 128),
                "shared_down": (1, 128, 192),
                "to_latent": (128, 64),
                "to_latent_bias": (64,),
                "from_latent": (64, 128),
                "from_latent_bias": (128,),
                **{f"{place}_norm": (128,) for place in NORMS},
            },
        ),
    ],
    ids=["one call", "two calls"],
)
def test_the_state_has_the_manuals_entries(options, entries):
    variables = jax.eval_shape(linen.MoE(*SIZES, **options).init, jax.random.key(0), X)
    assert {name: array.shape for name, array in variables["params"].items()} == entries


@EACH
@pytest.mark.parametrize("shape", [(128,), (0, 128), (2, 3, 128)])
def test_quantised_blocks_keep_any_inputs_shape_and_dtype(options, shape):
    def run(x):
        return make(quantize=True, **options)(x)

    y = jax.eval_shape(run, jax.ShapeDtypeStruct(shape, jnp.bfloat16))
    assert (y.shape, y.dtype) == (shape, jnp.bfloat16)


@pytest.mark.parametrize("implementation", ["cpu", *SM90])
def test_a_weighted_shared_expert_runs_in_the_routed_experts_kernel(implementation):
    block = nnx.eval_shape(lambda: make(quantize=True, implementation=implementation, **ONE_CALL))
    lowered = jax.jit(lambda block, x: block(x)).lower(block, X).as_text()
    assert lowered.count("custom_call @jax_megamoe_moe") == 1
    assert "ragged_dot" not in lowered


@pytest.mark.parametrize("implementation", SM90)
def test_a_workspace_splits_the_shared_weights_with_the_tokens(implementation):
    mesh, x = make_mesh(implementation, (2,), ("ep",)), X.reshape(-1, 128)[:7]
    workspace = mm.PeerWorkspace.for_moe(mesh, "ep", max_tokens=4, hidden=128, top_k=2)
    options = ONE_CALL | {"quantize": True, "implementation": implementation}
    y = make(mesh=mesh, workspace=workspace, **options)(x).block_until_ready()
    workspace.check()
    workspace.close()
    with jax.default_device(mesh.devices[0]):
        assert_same_bits(y, make(**options)(x))


def test_scales_may_be_integers_of_any_size():
    block = MoE(64, 64, 4, 2, scale=2**70, logit_scale=2**40, rngs=nnx.Rngs(0))
    _, routing = block(jnp.ones((1, 64)), return_routing=True)
    assert routing.topk_weights.tolist() == [[2.0**70, 0]]
