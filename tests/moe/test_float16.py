"""The composed path keeps what float16 cannot hold in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.dense import assert_matches, dense_moe

import jax_megamoe as mm

IDS, WEIGHTS = np.int32([[0], [1], [0], [1]]), np.full((4, 1), 0.25, np.float32)

both_ways = pytest.mark.parametrize("implementation", ["cpu", "reference"])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def experts(gate=1.0, up=1.0, down=1.0):
    sizes = enumerate((gate, up, down))
    return mm.Experts(*(np.float16(normal(2, 128, 128, seed=i) * size / 11) for i, size in sizes))


X = np.float16(normal(4, 128))
A, B = normal(2, 8, 128), normal(2, 128, 8)


@both_ways
@pytest.mark.parametrize(
    "lora",
    [mm.LoRA(up=(100 * A, 0 * B), scale=64), mm.LoRA(up=(A, 100 * B), scale=16)],
    ids=["low-rank rows", "update"],
)
def test_an_adapters_scale_overflows_nothing(implementation, lora):
    arguments = X, IDS, WEIGHTS, experts(gate=0.01)
    y = mm.mega_moe(*arguments, lora=lora, implementation=implementation)
    assert_matches(y, dense_moe(*arguments, lora=lora), 2e-3)


def test_the_routing_weights_gradient_where_scaled_rows_are_huge():
    frozen = experts(300, 300, 1 / 3000).quantize("fp8")

    def gradient(x):
        return jax.grad(lambda w: mm.mega_moe(x, IDS, w, frozen).astype(jnp.float32).sum())(WEIGHTS)

    assert_matches(gradient(X), gradient(np.float32(X)), 0.015)


def test_a_small_routing_weight_does_not_underflow_an_adapters_gradient():
    def loss(layer, lora):
        return 1e-4 * layer(X, IDS, WEIGHTS / 10, experts(), lora=lora).astype(jnp.float32).sum()

    lora = mm.LoRA(down=(A / 11, B / 1000))
    found, wanted = (jax.grad(functools.partial(loss, f))(lora) for f in (mm.mega_moe, dense_moe))
    assert_matches(found.down[0], wanted.down[0], 0.03)
