"""The exchanges and a placement in bfloat16, on all GPUs. Four or more pose as two hosts."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import P
from jax.sharding import Mesh

import jax_megamoe as mm
from benchmarks import exchanges, harness, layers
from benchmarks.exchanges import EXCHANGES, RANKS
from benchmarks.harness import Comparison, Step
from benchmarks.hopper import timing
from benchmarks.hopper.layer_data import Model
from benchmarks.hopper.plan import FULL, Plan
from benchmarks.report import Section

_TIMEOUT_S = 20
_NOTE = (
    "T is for each rank. On up to eight ranks the default is the all-gather. Hops between the "
    '"hosts" cross no network here. The placement has a spare place on each rank, and is planned '
    "from the very routing that is timed."
)


def on_all_gpus(seconds: float, plan: Plan = FULL) -> Iterator[Section]:
    plan.require_machine()
    ranks = 1 << (jax.device_count().bit_length() - 1)  # So that they divide the experts.
    if ranks < 2:
        print("The exchanges are left out, as JAX has only one device here.", file=sys.stderr)
        return
    mesh = Mesh(np.reshape(jax.devices()[:ranks], (2 if ranks > 2 else 1, -1)), RANKS)
    for name in plan.exchanges.models:
        model = Model(name)
        for kind, tokens in exchanges.passes(plan.exchanges.tokens):
            with contextlib.ExitStack() as stack:
                ways = _ways(stack, mesh, model.shape, tokens)
                program = functools.partial(
                    exchanges.program, mesh, kind, implementation=plan.implementation
                )
                comparisons = _compare(program, ways, mesh, model, tokens, plan, seconds)
            title = f"Exchanges on {dict(mesh.shape)}: {name}, {kind.lower()}"
            yield Section(title, comparisons, note=_NOTE)


def _ways(
    stack: contextlib.ExitStack, mesh: Mesh, shape: layers.LayerShape, tokens: int
) -> dict[str, dict[str, Any]]:
    """The options of each contender. `stack` closes their workspaces."""

    def workspace(axes: Any, max_tokens: int) -> mm.PeerWorkspace:
        sizes = {"max_tokens": max_tokens, "hidden": shape.hidden, "top_k": shape.top_k}
        made = mm.PeerWorkspace.for_moe(mesh, axes, **sizes, timeout_s=_TIMEOUT_S)
        return stack.enter_context(made)

    ways = {harness.DEFAULT: {}, "all_to_all": {"exchange": "all_to_all"}}
    if (hosts := mesh.shape["host"]) > 1:
        ways["two hops"] = two_hops = {"exchange": EXCHANGES["two hops"]}
        within_host = workspace("ep", hosts * tokens)
        ways["two hops with a workspace"] = two_hops | {"workspace": within_host}
    return ways | {"workspace": {"workspace": workspace(RANKS, tokens)}}


def _compare(
    program: Callable[..., Any],
    ways: dict[str, dict[str, Any]],
    mesh: Mesh,
    model: Model,
    tokens: int,
    plan: Plan,
    seconds: float,
) -> list[Comparison]:
    """For each routing. Every contender must agree with the default."""
    spread = functools.partial(jax.device_put, device=jax.NamedSharding(mesh, P(RANKS)))
    programs = {name: program(**options) for name, options in ways.items()}
    x, experts, comparisons = spread(model.tokens(tokens * mesh.size)), spread(model.experts), []
    for routing in plan.exchanges.routings:
        ids, weights = layers.random_routing(model.shape, len(x), routing)
        routed = x, *spread((ids, weights))
        counts = np.bincount(ids.ravel(), minlength=experts.num_experts)
        placement = mm.place_experts(counts, mesh.size, spare=1)
        placed = spread(jax.tree.map(lambda a, places=placement: a[places], model.experts))
        calls = {name: (each, *routed, experts) for name, each in programs.items()}
        with_placement = program(**ways["workspace"], placement=placement)
        calls["workspace, placed"] = with_placement, *routed, placed

        expected = programs[harness.DEFAULT](*routed, experts)[0][timing.checked_rows(len(x))]
        fault = timing.checked_rows_within(expected, exchanges.TOLERANCE)
        default, *others = (timing.forgiving(name, _step, *call) for name, call in calls.items())
        workload = harness.Workload(f"T = {tokens}, {routing}", fault)
        comparisons.append(harness.compare(workload, default, others, seconds))
    return comparisons


def _step(program: Callable[..., Any], *args: Any) -> Step:
    return timing.back_to_back([lambda: [program(*args)[0]]], jax.block_until_ready)
