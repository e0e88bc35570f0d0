"""Compiles for H100s with XLA's GPU compiler, which needs JAX's CUDA plugin but no GPU."""

import functools
import importlib.metadata
import pathlib

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

from support.hlo import Program

PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")


@functools.cache
def mesh(ranks=1, axis_name="ranks", major=9):
    """With another `major` compute capability, of a card that is otherwise an H100."""
    if not any(any(importlib.metadata.distributions(name=name)) for name in PLUGINS):
        pytest.skip("needs JAX's CUDA plugin, which `make test-xla-gpu` installs")
    card = pathlib.Path(__file__).with_name("h100.txtpb").read_text()
    if major != 9:
        card = card.replace("major: 9 feature_extension: ACCELERATED_FEATURES", f"major: {major}")
    topology = f"1x{-(-ranks // 8)}x8"
    hosts = topologies.get_topology_desc(platform="cuda", target_config=card, topology=topology)
    return Mesh(np.array(hosts.devices[:ranks]), (axis_name,))


def hosts_of_eight(count):
    return Mesh(mesh(8 * count).devices.reshape(count, 8), ("host", "ep"))


def placed(shapes, specs, on):
    """`shapes` with the shardings that `specs`, a prefix of their tree, gives them."""

    def place(spec, leaf):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(on, spec))

    return jax.tree.map(
        lambda spec, tree: jax.tree.map(functools.partial(place, spec), tree), specs, shapes
    )


def compile_for_one(function, *shapes, major=9, **jit_options):
    lowered = jax.jit(function, **jit_options).lower(*placed(shapes, jax.P(), mesh(major=major)))
    return Program(lowered.compile())


def compile_for(on, function, *shapes, in_specs, out_specs, **compiler_options):
    """`function` is one rank's program, and `shapes` are those of all ranks together."""
    mapped = jax.shard_map(function, mesh=on, in_specs=in_specs, out_specs=out_specs)
    lowered = jax.jit(mapped).lower(*placed(shapes, in_specs, on))
    return Program(lowered.compile(compiler_options))


def compile_for_eight(*args, **options):
    return compile_for(mesh(8), *args, **options)
