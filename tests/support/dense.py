"""The layer as a plain float32 formula, every expert on every token, for JAX to differentiate."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_megamoe as mm


def dense_moe(
    x, ids, weights, experts, *, activation=None, shared=None, shared_weights=None, lora=None
):
    x = x.astype(jnp.float32)

    def every(stack, lora):
        def project(name, rows):
            matrix = getattr(stack, name)
            matrix = mm.dequantize(matrix) if stack.is_quantized else matrix.astype(jnp.float32)
            out = _times(rows, matrix.mT if stack.layout == "in_out" else matrix)
            if pair := lora and getattr(lora, name):
                out += lora.scale * _times(_times(rows, pair[0]), pair[1])
            bias = getattr(stack, f"{name}_bias")
            return out if bias is None else out + bias[:, None]

        rows = jnp.broadcast_to(x, (stack.num_experts, *x.shape))
        inputs = [project(name, rows) for name in ("gate", "up")[stack.gate is None :]]
        return project("down", jax.vmap(activation or mm.SwiGLU())(*inputs))

    chosen = (jax.nn.one_hot(ids, experts.num_experts) * weights[..., None]).sum(1)
    y = (chosen.T[..., None] * every(experts, lora)).sum(0)
    if shared is not None:
        factors = 1 if shared_weights is None else shared_weights.T[..., None]
        y += (factors * every(shared, None)).sum(0)
    return y


def _times(rows, matrices):
    return jnp.einsum("eti,eoi->eto", rows, matrices.astype(jnp.float32), precision="highest")


def result_and_gradients(layer, arguments):
    """`layer(**arguments)`, and the gradients of its float arrays for a fixed cotangent."""
    leaves, tree = jax.tree.flatten(arguments, is_leaf=lambda node: isinstance(node, mm.QArray))

    def is_trained(leaf):
        return not isinstance(leaf, mm.QArray) and jnp.issubdtype(leaf.dtype, jnp.floating)

    def run(trained, frozen):
        def call(trained):
            merged = [f if t is None else t for t, f in zip(trained, frozen, strict=True)]
            return layer(**tree.unflatten(merged))

        y, pull_back = jax.vjp(call, trained)
        dy = np.random.default_rng(1).standard_normal(y.shape).astype(jnp.bfloat16)
        return y, tree.unflatten(pull_back(jnp.asarray(dy, y.dtype) + jnp.zeros_like(y))[0])

    trained = [leaf if is_trained(leaf) else None for leaf in leaves]
    return jax.jit(run)(trained, [None if is_trained(leaf) else leaf for leaf in leaves])


def assert_matches(actual, expected, tolerance):
    """Each array as a whole, and each element against the array's largest."""
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, a), b in pairs:
        name = jax.tree_util.keystr(path)
        a, b = np.asarray(a).astype(float), np.asarray(b).astype(float)
        assert a.shape == b.shape and b.any(), name
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b), name
        assert abs(a - b).max() <= 2 * tolerance * abs(b).max(), name
