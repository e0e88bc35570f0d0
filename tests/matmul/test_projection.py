"""The product of a block's router and latent projections."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.implementations import NATIVE, devices_for

import jax_megamoe as mm
from jax_megamoe.dense.projection import project

FLOAT32 = np.dtype(np.float32)


def normal(shape, dtype="float32"):
    return np.random.default_rng(len(shape) + shape[0]).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("implementation", NATIVE)
@pytest.mark.parametrize(
    ("x_dtype", "w_dtype"),
    [("bfloat16",) * 2, ("float16", "bfloat16"), ("bfloat16", "float32"), ("float32",) * 2],
)
def test_a_row_has_float32_accuracy_and_the_same_bits_alone(implementation, x_dtype, w_dtype):
    x, w = normal((67, 256), x_dtype), normal((256, 33), w_dtype)
    run = jax.jit(lambda x, w: project(x, w, FLOAT32, implementation))
    with jax.default_device(devices_for(implementation)[0]):
        assert f'runs on   "{implementation}"' in mm.explain(run, x, w)
        y, alone = run(x, w), run(x[66], w)
    want = x.astype(np.float64) @ w.astype(np.float64)
    assert np.linalg.norm(y - want) < 1e-6 * np.linalg.norm(want)
    np.testing.assert_array_equal(alone, np.asarray(y)[66])


def test_it_transforms_as_a_plain_product_does():
    def results(product):
        def loss(x, w):
            return jnp.sum(product(x, w) ** 2)

        x, w = normal((3, 4)), normal((4, 2))
        return (
            jax.vmap(product, (None, 2))(x, jnp.asarray(normal((4, 2, 5)))),
            jax.jacfwd(product, 1)(x, w),
            jax.hessian(loss, (0, 1))(x, w),
            product(x[:0], w),
        )

    got = jax.jit(lambda: results(lambda x, w: project(x, w, FLOAT32, None)))()
    want = jax.jit(lambda: results(jnp.matmul))()
    for ours, theirs in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


@pytest.mark.parametrize("implementation", NATIVE)
def test_a_layer_of_a_stack_has_the_bits_of_its_slice(implementation):
    x, stack = normal((3, 256)), normal((4, 256, 32), "bfloat16")
    run = jax.jit(lambda x, w, layer=None: project(x, w, FLOAT32, implementation, layer))
    with jax.default_device(devices_for(implementation)[0]):
        np.testing.assert_array_equal(run(x, stack, np.int32(2)), run(x, stack[2]))


def test_the_cpu_reads_a_stack_where_it_lies():
    run = jax.jit(lambda x, w, layer: project(x, w, FLOAT32, "cpu", layer))
    with jax.default_device(devices_for("cpu")[0]):
        compiled = run.lower(normal((1, 256)), normal((4, 256, 128)), np.int32(2)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 256 * 128


def test_a_stack_transforms_as_its_slice_does():
    def results(product):
        x, stack, layers = normal((3, 4)), jnp.asarray(normal((5, 4, 2))), jnp.array([4, 1])
        gradients = jax.grad(lambda x, w: jnp.sum(product(x, w, layers[1]) ** 2), (0, 1))
        return gradients(x, stack), jax.vmap(product, (None, None, 0))(x, stack, layers)

    got = jax.jit(lambda: results(lambda x, w, layer: project(x, w, FLOAT32, None, layer)))()
    want = jax.jit(lambda: results(lambda x, w, layer: x @ w[layer]))()
    for ours, theirs in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", ["xla", "reference"])
def test_a_block_that_names_no_kernel_gets_none(name):
    run = jax.jit(lambda x, w: project(x, w, FLOAT32, name))
    assert "custom_call" not in run.lower(normal((3, 256)), normal((256, 16))).as_text()
