"""The exchanges beside each other, on CPU processes that pose as hosts and talk over loopback."""

import functools
import json
import pathlib
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.experimental import multihost_utils
from jax.sharding import Mesh

import jax_megamoe as mm
from benchmarks import harness, layers
from benchmarks.report import Section, milliseconds
from examples import cluster

RANKS = ("host", "ep")
EXCHANGES = {
    "all_gather": "all_gather",
    "all_to_all": "all_to_all",
    "two hops": ("all_to_all", "all_gather"),
}
TOLERANCE = 0.02
"""Of a row. Each exchange rounds other partial sums to bfloat16."""

_HOSTS, _RANKS_ON_A_HOST = 4, 2
_SHAPE = layers.LayerShape(hidden=512, intermediate=128, num_experts=32, top_k=2)
_TOKENS = (4, 512)  # On each rank.


def passes(tokens: Any) -> list[tuple[str, int]]:
    """A forward pass for each number of tokens, and a training step for the last."""
    return [*(("Forward", count) for count in tokens), ("Training step", tokens[-1])]


def program(mesh: Mesh, kind: str, **options: Any) -> Callable[..., Any]:
    """Of `(x, ids, weights, experts)`. Its first result is y, or else the gradient of x."""
    layer = functools.partial(mm.mega_moe, axis_name=RANKS, **options)
    layer = jax.shard_map(layer, mesh=mesh, in_specs=P(RANKS), out_specs=P(RANKS))

    def run(x: jax.Array, ids: jax.Array, weights: jax.Array, experts: mm.Experts) -> Any:
        if kind == "Forward":
            return (layer(x, ids, weights, experts),)
        y, pull_back = jax.vjp(lambda x, w, e: layer(x, ids, w, e), x, weights, experts)
        return pull_back(y)

    return jax.jit(run)


def across_processes(seconds: float) -> Iterator[Section]:
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "rows.json")
        cluster.run(["-m", "benchmarks.exchanges", seconds, path], _HOSTS, _RANKS_ON_A_HOST)
        rows = json.loads(path.read_text("utf-8"))
    title = f"Exchanges on {_HOSTS} CPU processes of {_RANKS_ON_A_HOST} ranks"
    yield Section(title, rows=rows, note=f"{_SHAPE}, in bfloat16. T is for each rank.")


def _rows(seconds: float) -> Iterator[dict[str, str]]:
    """Every process runs this."""
    mesh = Mesh(np.reshape(jax.devices(), (_HOSTS, -1)), RANKS)
    hidden, intermediate, count, _ = _SHAPE
    gate, up, down = _normal(3, count, intermediate, hidden, size=hidden**-0.5)
    for kind, tokens in passes(_TOKENS):
        programs = {name: program(mesh, kind, exchange=each) for name, each in EXCHANGES.items()}
        x = _normal(tokens * mesh.size, hidden)
        for routing in layers.ROUTINGS:
            whole = (
                x,
                *layers.random_routing(_SHAPE, len(x), routing),
                mm.Experts(gate, up, down.mT),
            )
            args = jax.tree.map(functools.partial(_spread, mesh), whole)
            steps = {name: functools.partial(each, *args) for name, each in programs.items()}
            work = f"{kind}, T = {tokens}, {routing}"
            _check_agreement(work, steps)
            yield {"Work": work} | _time_together(steps, seconds)


def _normal(*shape: int, size: float = 1.0) -> np.ndarray:
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return (size * values).astype(jnp.bfloat16)


def _spread(mesh: Mesh, array: np.ndarray) -> jax.Array:
    sharding = jax.NamedSharding(mesh, P(RANKS))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def _check_agreement(work: str, steps: dict[str, Callable[[], Any]]) -> None:
    """Each process checks its own tokens."""
    results = {
        name: np.concatenate(
            [part.data for part in jax.block_until_ready(step())[0].addressable_shards]
        )
        for name, step in steps.items()
    }
    fault_of = harness.rows_within(results["all_gather"], TOLERANCE)
    for name, result in results.items():
        if fault := fault_of(result):
            raise ValueError(f"{name} disagrees with all_gather on {work}: {fault}")


def _time_together(steps: dict[str, Callable[[], Any]], seconds: float) -> dict[str, str]:
    """All processes must make the same calls, so they all go by the first one's clock."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    deadline, rounds = time.perf_counter() + seconds * len(steps), 0
    while multihost_utils.broadcast_one_to_all(
        np.int32(rounds < harness.ROUNDS or time.perf_counter() < deadline)
    ):
        rounds += 1
        for name, step in steps.items():
            multihost_utils.sync_global_devices(name)
            start = time.perf_counter()
            jax.block_until_ready(step())
            samples[name].append(time.perf_counter() - start)
    timings = {name: harness.Timing.of(taken) for name, taken in samples.items()}
    return {name: f"{milliseconds(t.median)} ±{t.spread:.0%}" for name, t in timings.items()}


if __name__ == "__main__":
    with cluster.joined():
        table = list(_rows(float(sys.argv[1])))
        if jax.process_index() == 0:
            pathlib.Path(sys.argv[2]).write_text(json.dumps(table), "utf-8")
