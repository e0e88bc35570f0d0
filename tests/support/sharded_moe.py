"""Runs a case's layer inside shard_map."""

import functools

import jax
from jax import P

import jax_megamoe as mm


def sharded_layer(mesh, axis_name="ep", tokens=None, check_vma=True, body=None, **options):
    """A jitted `(x, ids, weights, experts, shared)`, which takes NumPy arrays.

    `tokens` is the tokens' spec, by default the experts'. `body(layer, *args)` replaces the call.
    """
    tokens = P(axis_name) if tokens is None else tokens
    specs = (tokens, tokens, tokens, P(axis_name), P())

    def layer(x, ids, weights, experts, shared):
        return mm.mega_moe(x, ids, weights, experts, shared=shared, axis_name=axis_name, **options)

    mapped = jax.shard_map(
        layer if body is None else functools.partial(body, layer),
        mesh=mesh,
        in_specs=specs,
        out_specs=tokens,
        check_vma=check_vma,
    )
    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
    if mesh.explicit_axes:
        return jax.jit(
            lambda *args: mapped(*map(jax.reshard, args, shardings)), in_shardings=shardings
        )
    return jax.jit(mapped, in_shardings=shardings)


def run_sharded(case, mesh, axis_name="ep", **options):
    options |= {"activation": case.activation, "compute_dtype": case.compute_dtype}
    layer = sharded_layer(mesh, axis_name, **options)
    return jax.block_until_ready(layer(*case.args, case.shared))
