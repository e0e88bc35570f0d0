"""One call of a native kernel, as data."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jax_megamoe.runtime import axes, native


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """What a handler in ffi/bindings reads, in the order in which it reads it.

    With `peer_axes`, the kernel checks its place along them against its rank in the workspace.
    """

    implementation: str
    op: str
    operands: Sequence[jax.Array | None]
    results: Sequence[jax.ShapeDtypeStruct]
    attributes: dict[str, int | float | str]
    peer_axes: axes.Axes = ()

    def run(self, virtual_ranks: int = 1) -> list[jax.Array]:
        native.load(self.implementation)
        # Handlers take an empty array for an absent operand.
        operands = [jnp.zeros(0, jnp.float32) if x is None else x for x in self.operands]
        if self.peer_axes:
            operands.append(lax.axis_index(self.peer_axes))
        attributes = self.attributes | {
            "virtual_ranks": virtual_ranks,
            "ends_with_axis_index": int(bool(self.peer_axes)),
        }
        call = functools.partial(
            jax.ffi.ffi_call(native.target(self.implementation, self.op), list(self.results)),
            **jax.tree.map(_as_attribute, attributes),
        )
        if self.peer_axes and native.PLATFORMS[self.implementation] == "cuda":
            call = _apart_from_collectives(call, self.peer_axes)
        results = [_in_memory_of_its_own(result) for result in call(*axes.vary_alike(operands))]
        return axes.vary_alike(results, also=axes.varying_axes(operands))


def _in_memory_of_its_own(result: jax.Array) -> jax.Array:
    """XLA:GPU would write a result straight into a slice that it updates, even one being read."""
    return lax.optimization_barrier(result)


def _apart_from_collectives(call: Callable[..., Any], peer_axes: axes.Axes) -> Callable[..., Any]:
    """Keeps XLA:GPU from leaving a collective in flight across a kernel that waits for its peers.

    Both need SMs, so ranks that started them in opposite orders would wait for each other. XLA
    keeps one collective in flight at a time, and counts those in a function that it cannot inline.
    So the kernel shares such a function with a permutation that moves nothing between ranks.
    """
    to_itself = [(rank, rank) for rank in range(axes.count_ranks(peer_axes))]

    @jax.jit
    def as_a_collective(*operands: jax.Array) -> Any:
        *others, axis_index = operands
        return call(*others, lax.ppermute(axis_index, peer_axes, to_itself))

    return set_xla_metadata(inlineable="false")(as_a_collective)


def run_on_virtual_ranks(calls: Sequence[KernelCall]) -> list[list[jax.Array]]:
    """Runs one call for each rank of a workspace on one device, each on its own share of the SMs.

    This exercises the peer protocol on a machine with a single GPU. Returns each call's results.
    """
    operands = [operand for call in calls for operand in call.operands]
    results = [result for call in calls for result in call.results]
    flat = dataclasses.replace(calls[0], operands=operands, results=results).run(len(calls))
    each = len(calls[0].results)
    return [flat[start : start + each] for start in range(0, len(flat), each)]


def scratch(nbytes: int) -> jax.ShapeDtypeStruct:
    """A result that gives a kernel `nbytes` of XLA's memory, in rows so that no axis is huge."""
    row = 1024
    return jax.ShapeDtypeStruct((-(-nbytes // row), row), jnp.uint8)


def _as_attribute(value: int | float | str) -> np.generic | str:
    if isinstance(value, str):
        return value
    return np.float32(value) if isinstance(value, float) else np.int64(value)
