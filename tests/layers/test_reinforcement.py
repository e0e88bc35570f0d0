"""A block replays a recorded routing, and gives a token the same bits in a rollout and a step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.blocks import tokens

from jax_megamoe.layers.moe.norms import NORMS
from jax_megamoe.nnx import MoE

SHARED = {"shared_intermediate": 64, "num_shared": 2}
GROUPS = {"score": "sigmoid", "num_groups": 4, "top_groups": 2, "use_choice_bias": True}
JOINT = {"shared_weighting": "joint", "use_expert_scale": True, "use_global_scale": True, **SHARED}
ROUTERS = {
    "groups": GROUPS,
    "hash table": {"hash_vocab_size": 5},
    "sparsemixer": {"sparsemixer_eps": 0.3},
    "joint": {"identity_experts": 2, **JOINT},
}


def drawn(sizes, **options):
    """A block with no weight of 0 or 1, which would hide a rounding."""
    block = nnx.eval_shape(lambda: MoE(*sizes, rngs=nnx.Rngs(0), **options))
    random = np.random.default_rng(0)

    def draw(leaf):
        if leaf.dtype == jnp.int32:
            return jnp.asarray(random.integers(0, sizes[2], leaf.shape), leaf.dtype)
        values = (random.random(leaf.shape, np.float32) - 0.5) / 8
        return jnp.asarray((values + (leaf.ndim == 1)).astype(leaf.dtype))

    return jax.tree.map(draw, block)


def assert_same_bits(got, want):
    for ours, theirs in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_array_equal(*(np.asarray(a).view(np.uint8) for a in (ours, theirs)))


@pytest.mark.parametrize("options", ROUTERS.values(), ids=ROUTERS)
def test_a_block_replays_its_own_choice_and_that_of_other_tokens(options):
    block, x = drawn((128, 64, 8, 2), **options), tokens(2, 3)
    mask = np.arange(6).reshape(2, 3) > 0
    y, routing = block(x, np.arange(6).reshape(2, 3) % 5, mask=mask, return_routing=True)

    def replay(ids):
        return block(x, mask=mask, topk_ids=ids, return_routing=True)

    assert_same_bits(replay(routing.topk_ids), (y, routing))
    others = np.array([[[1, 2], [7, 0], [-1, 3]], [[5, 99], [-1, -1], [2, 6]]])
    _, replayed = replay(others)
    want = np.where(mask[..., None] & (others < 99), others, -1)
    np.testing.assert_array_equal(replayed.topk_ids, want)
    np.testing.assert_array_equal(replayed.topk_weights > 0, want >= 0)
    assert_same_bits(replayed.logits, routing.logits)


def test_replayed_experts_are_weighed_with_the_shared_ones_and_then_scaled():
    block, x = drawn((128, 64, 8, 2), identity_experts=2, **JOINT), tokens(3)
    ids = np.array([[9, 0], [-1, 4], [3, 1]])
    _, routing = block(x, topk_ids=ids, return_routing=True)
    scores = np.exp(x.astype(np.float64) @ np.asarray(block.router[...]))
    chosen = np.where(ids < 0, 0, np.take_along_axis(scores, ids, 1))
    want = chosen / (chosen.sum(1) + scores[:, 10:].sum(1))[:, None]
    want *= np.asarray(block.expert_scale[...])[ids] * np.asarray(block.global_scale[...])
    np.testing.assert_allclose(routing.topk_weights, want, rtol=1e-5)


def test_only_the_replayed_experts_and_their_logits_are_trained():
    block, x = drawn((128, 64, 8, 2)), tokens(3)
    ids = np.array([[6, 1], [1, 3], [-1, -1]])
    gradients = nnx.jit(nnx.grad(lambda block: jnp.sum(block(x, topk_ids=ids) ** 2)))(block)
    assert np.flatnonzero(np.any(gradients["up"][...], axis=(1, 2))).tolist() == [1, 3, 6]
    assert np.flatnonzero(np.any(gradients["router"][...], axis=0)).tolist() == [1, 3, 6]


def test_a_block_names_a_bad_recording():
    block = drawn((128, 64, 8, 2))
    with pytest.raises(ValueError, match=r"topk_ids has shape \(3,\).*top_k=2.*\(3, 2\)"):
        block(tokens(3), topk_ids=np.zeros(3, int))
    with pytest.raises(TypeError, match="topk_ids must be an integer array; got bool"):
        block(tokens(3), topk_ids=np.zeros((3, 2), bool))


BLOCKS = {
    "softmax": (1024, 128, "bfloat16", {"renormalize": False, "latent": 64}),
    "groups": (2048, 256, "bfloat16", {"router_dtype": "float32", "latent": 64, **GROUPS}),
    "weighed inputs": (1024, 32, "bfloat16", {"weigh_inputs": True, "sparsemixer_eps": 0.3}),
    "every part": (
        *(1024, 32, "float32"),
        {
            **dict.fromkeys(["use_router_bias", "use_latent_bias", "use_output_bias"], True),
            **dict.fromkeys(["use_expert_scale", "use_global_scale"], True),
            **{"logit_scale": 0.7, "logit_cap": 3.0, "scale": 2.3, "shared_scale": 0.3},
            **{"norms": NORMS, "latent": 128, "identity_experts": 3},
            **{"shared_weighting": "sigmoid", **SHARED},
        },
    ),
}


@pytest.mark.parametrize(("hidden", "num_experts", "dtype", "options"), BLOCKS.values(), ids=BLOCKS)
def test_a_rollout_has_the_bits_of_the_training_pass(hidden, num_experts, dtype, options):
    # Without XLA's optimisations, much that could differ does not. The fixture sets this back.
    jax.config.update("jax_disable_most_optimizations", False)
    block = drawn((hidden, 64, num_experts, 6), param_dtype=dtype, **options)
    x = np.random.default_rng(1).standard_normal((3, 37, hidden), np.float32).astype(dtype)

    def run(block, x):
        return block(x, return_routing=True)

    def loss(block, x):
        y, routing = run(block, x)
        return jnp.sum(y.astype(jnp.float32) ** 2), (y, routing)

    def rollout(block, x):
        return jax.lax.map(jax.vmap(lambda token: run(block, token)), x)

    _, trained = nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(block, x)
    assert np.isfinite(trained[0].astype(jnp.float32)).all()
    trained = jax.tree.map(np.asarray, trained)
    alone = [run(block, token) for token in x[1]]
    assert_same_bits(
        jax.tree.map(lambda *a: np.stack(a), *alone), jax.tree.map(lambda a: a[1], trained)
    )
    by_step = jax.jit(rollout)(block, x.swapaxes(0, 1))
    assert_same_bits(jax.tree.map(lambda a: np.asarray(a).swapaxes(0, 1), by_step), trained)
