"""JAX's transformations, in a form in which any may wrap any other.

Each takes a layer `(x, w) -> y` and gives another. `x` and `y` are `[T, H]`, and `w` is a tree of
floats. `axis` names an axis of the current mesh that nothing else uses.
"""

import jax
import jax.numpy as jnp
from jax import P, lax


def placed(tree, *spec):
    """On an Auto mesh, XLA decides."""
    is_explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return jax.tree.map(lambda leaf: jax.reshard(leaf, P(*spec)), tree) if is_explicit else tree


def on_ranks(function, axis, in_specs, out_spec, whole_mesh=False):
    """A `shard_map` whose arguments and result are whole outside it. The last axis is innermost."""

    def call(*arguments):
        split = jax.tree.map(lambda spec, tree: placed(tree, *spec), in_specs, arguments)
        mesh = jax.sharding.get_abstract_mesh()
        # A vmap around this must have an Explicit axis left to it, but an Auto one taken.
        takes_all = whole_mesh or (axis == mesh.axis_names[-1] and not mesh.explicit_axes)
        names = {*mesh.axis_names} - {*mesh.manual_axes} if takes_all else {axis}
        mapped = jax.shard_map(function, in_specs=in_specs, out_specs=out_spec, axis_names=names)
        return placed(mapped(*split))

    return call


def _two_of(w):
    return jax.tree.map(lambda leaf: jnp.stack([leaf, -leaf / 2]), w)


def _halves(x):
    return x.reshape(2, -1, x.shape[-1])


def jit(layer, axis):
    return jax.jit(layer)


def remat(layer, axis):
    return jax.checkpoint(layer)


def vmap_of_rows(layer, axis):
    mapped = jax.vmap(layer, (1, None), 1, axis_name=f"named {axis}")
    return lambda x, w: mapped(x.reshape(-1, 2, x.shape[-1]), w).reshape(x.shape)


def vmap_of_weights(layer, axis):
    return lambda x, w: jnp.subtract(*jax.vmap(layer, (None, 0))(x, _two_of(w)))


def vmap_of_both(layer, axis):
    return lambda x, w: jax.vmap(layer)(_halves(x), _two_of(w)).reshape(x.shape)


def vmap_over_ranks(layer, axis):
    def call(x, w):
        name = None if jax.sharding.get_abstract_mesh().explicit_axes else axis
        mapped = jax.vmap(layer, (0, None), spmd_axis_name=name)
        return placed(mapped(placed(_halves(x), axis), w)).reshape(x.shape)

    return call


def grad(layer, axis):
    """Every gradient shows in the result: the weights' are folded into one row."""

    def call(x, w):
        dx, dw = jax.grad(lambda x, w: jnp.sin(layer(x, w)).sum(), (0, 1))(x, w)
        rows = jnp.concatenate([leaf.reshape(-1, x.shape[-1]) for leaf in jax.tree.leaves(dw)])
        return dx + jnp.cos(jnp.arange(len(rows), dtype=rows.dtype)) @ rows / len(rows)

    return call


def jvp(layer, axis):
    return lambda x, w: jax.jvp(layer, (x, w), jax.tree.map(jnp.sin, (x, w)))[1]


def scan(layer, axis):
    return lambda x, w: lax.scan(lambda x, w: (x + layer(x, w) / 2, None), x, _two_of(w))[0]


def shard_map(layer, axis):
    return on_ranks(layer, axis, (P(axis), P()), P(axis))


ON_ONE_DEVICE = [jit, remat, vmap_of_rows, vmap_of_weights, vmap_of_both, grad, jvp, scan]
OVER_RANKS = [vmap_over_ranks, shard_map]
