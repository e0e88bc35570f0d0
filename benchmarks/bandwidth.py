"""One token through a stack of Granite's expert layers, beside a plain read of memory."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import lax

import jax_megamoe as mm
from benchmarks import harness, host, layers, random_layer
from benchmarks.cpu import FORMATS
from benchmarks.harness import Comparison, Step, Timing
from benchmarks.random_layer import GRANITE, Batch
from benchmarks.report import Section, milliseconds, percent

NUM_LAYERS = 24
"""No cache holds them all."""

NAMES = ("int4 by int8", "mxfp4 by int8", "int8 by int8", "int4", "fp8")


def one_token(seconds: float, names: Iterable[str] = NAMES) -> Iterator[Section]:
    """The stack and the read take turns, and a share is the median of those within the turns."""
    with host.reading() as read:
        measured = [_measure(name, read, seconds) for name in names]
    rows, comparisons = zip(*measured, strict=True)
    title = f"One token through {NUM_LAYERS} layers"
    yield Section(title, comparisons, host.machine(), rows)


def _measure(name: str, read: Step, seconds: float) -> tuple[dict[str, str], Comparison]:
    experts = random_layer.experts_in(GRANITE, FORMATS[name])
    batches = random_layer.batches(GRANITE, 1)
    work = random_layer.workload(name, GRANITE, batches, experts, layers.FOUR_BIT_TOLERANCE)
    stack = jax.tree.map(lambda leaf: np.repeat(np.asarray(leaf)[None], NUM_LAYERS, 0), experts)
    function = functools.partial(_every_layer, compute_dtype=FORMATS[name].compute_dtype)
    step = random_layer.step(function, _for_each_layer(batches), [jax.device_put(stack)])

    fault = work.fault(step(0)[0])
    samples = harness.time_call_by_call({"ours": step, "read": read}, seconds)
    taken = np.divide(samples["ours"], NUM_LAYERS)
    timing, read_for = Timing.of(taken), np.divide(samples["read"], host.READ_BYTES)
    row = {
        "Weights, and rows if named": name,
        "One layer": "wrong" if fault else f"{milliseconds(timing.median)} ±{timing.spread:.0%}",
        "Plain read": f"{1e-9 / np.median(read_for):.1f} GB/s",
        "Of read bandwidth": percent(harness.median_ratio(read_for * work.bytes_moved, taken)),
    }
    timings, wrong = ({}, {'"cpu"': fault}) if fault else ({'"cpu"': timing}, {})
    return row, Comparison(name, work.flops, work.bytes_moved, ['"cpu"'], timings, {}, wrong)


def _for_each_layer(batches: list[Batch]) -> list[Batch]:
    """Each call starts with another routing, so that it does not meet the last call's experts."""
    turns = (np.arange(len(batches))[:, None] + np.arange(NUM_LAYERS)) % len(batches)
    return [Batch(*(np.stack(part)[turn] for part in zip(*batches, strict=True))) for turn in turns]


@functools.partial(jax.jit, static_argnames="compute_dtype")
def _every_layer(x: Any, ids: Any, weights: Any, stack: mm.Experts, compute_dtype: Any) -> Any:
    def run(step: tuple) -> jax.Array:
        *batch, layer = step
        options = {"layer": layer, "compute_dtype": compute_dtype, "implementation": "cpu"}
        return mm.mega_moe(*batch, stack, **options)

    return lax.map(run, (x, ids, weights, np.arange(NUM_LAYERS)))
