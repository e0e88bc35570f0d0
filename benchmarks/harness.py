"""Checks and times our implementation beside its peers, on any platform."""

import dataclasses
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

ROUNDS = 3
"""Contenders take at least this many turns, so that a slow spell of the machine hits them all."""

_LONGEST_TURN = 0.3  # In seconds, unless one call takes longer.

DEFAULT = "default"
"""The first contender of a sweep, in which all the others are ours too."""

Step = Callable[[int], Any]
"""Does the work once and waits for it. The argument counts calls, to rotate through data."""


class Missing(Exception):
    """A contender cannot run here. The message says what it needs."""


@dataclasses.dataclass(frozen=True)
class Contender:
    """`prepare` builds the step, or raises `Missing` or `ImportError`.

    A step that returns a `Timed` is trusted to have measured itself.
    """

    name: str
    prepare: Callable[[], Step]


@dataclasses.dataclass(frozen=True)
class Timed:
    """A result, with seconds that leave out what the wall clock would count, such as start-up."""

    result: Any
    seconds: float


@dataclasses.dataclass(frozen=True)
class Workload:
    """`fault` sees each contender's result for call 0, and says what is wrong with it, if any."""

    name: str
    fault: Callable[[Any], str | None]
    flops: float = 0
    bytes_moved: float = 0


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds a call. `spread` is half the interquartile range, as a share of the median."""

    median: float
    spread: float
    calls: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Timing":
        low, median, high = map(float, np.percentile(seconds, [25, 50, 75]))
        return cls(median, (high - low) / 2 / median, len(seconds))


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Each contender is in `timings`, in `missing` or in `wrong`; the last two give reasons."""

    workload: str
    flops: float
    bytes_moved: float
    contenders: list[str]
    """Ours comes first."""
    timings: dict[str, Timing]
    missing: dict[str, str]
    wrong: dict[str, str]

    @property
    def ours(self) -> Timing | None:
        return self.timings.get(self.contenders[0])

    @property
    def ours_failed(self) -> bool:
        ours = self.contenders if self.contenders[0] == DEFAULT else self.contenders[:1]
        return any(name not in self.timings for name in ours)

    @property
    def speedup(self) -> float | None:
        """The best peer's time over ours."""
        peers = [self.timings[name].median for name in self.contenders[1:] if name in self.timings]
        return min(peers) / self.ours.median if peers and self.ours else None


def compare(
    workload: Workload, ours: Contender, peers: Sequence[Contender], seconds: float = 1.0
) -> Comparison:
    """Times each contender whose result is right, for about `seconds` and at least once a round."""
    steps, missing, wrong = {}, {}, {}
    for contender in (ours, *peers):
        try:
            step = contender.prepare()
            result = _call(step, 0).result
        except (Missing, ImportError) as error:
            missing[contender.name] = str(error)
            continue
        if fault := workload.fault(result):
            wrong[contender.name] = fault
        else:
            steps[contender.name] = step
    names = [contender.name for contender in (ours, *peers)]
    timings = time_in_turns(steps, seconds)
    return Comparison(
        workload.name, workload.flops, workload.bytes_moved, names, timings, missing, wrong
    )


def time_in_turns(steps: dict[str, Step], seconds: float = 1.0) -> dict[str, Timing]:
    """Times steps that have been called before, so that nothing is left to compile."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in _rounds(seconds * len(steps)):
        for name, step in steps.items():
            # The last contender's idle threads spin for a while, and would slow this one.
            time.sleep(min(seconds, 0.05))
            end_of_turn = time.perf_counter() + min(seconds / ROUNDS, _LONGEST_TURN)
            while True:
                samples[name].append(_call(step, len(samples[name]) + 1).seconds)
                if time.perf_counter() >= end_of_turn:
                    break
    return {name: Timing.of(taken) for name, taken in samples.items()}


def time_call_by_call(steps: dict[str, Step], seconds: float = 1.0) -> dict[str, list[float]]:
    """The seconds of each step in each round, where a round calls every step once.

    It suits steps that share their threads. Neighbouring calls find the machine in the same state,
    so the ratios within rounds are steadier than the times. Each round has an order of its own,
    since a call's time depends on the one before. Each step gets about `seconds`.
    """
    samples: dict[str, list[float]] = {name: [] for name in steps}
    shuffler = random.Random(0)
    for index in _rounds(seconds * len(steps)):
        for name in shuffler.sample(list(steps), len(steps)):
            samples[name].append(_call(steps[name], index).seconds)
    return samples


def median_ratio(seconds: Sequence[float], baseline: Sequence[float]) -> float:
    """Of two steps' times in the same rounds."""
    return float(np.median(np.divide(seconds, baseline)))


def best_seconds(step: Step, calls: int = 5) -> float:
    """The fastest of a few calls after a first one, for measuring what the machine can do."""
    step(0)
    return min(_call(step, index + 1).seconds for index in range(calls))


def _rounds(seconds: float) -> Iterator[int]:
    """Counts from 1, to at least `ROUNDS` and until `seconds` have passed."""
    deadline = time.perf_counter() + seconds
    for index in itertools.count(1):
        yield index
        if index >= ROUNDS and time.perf_counter() >= deadline:
            break


def _call(step: Step, index: int) -> Timed:
    start = time.perf_counter()
    result = step(index)
    return result if isinstance(result, Timed) else Timed(result, time.perf_counter() - start)


def rotation(value: Any, nbytes: int, total_bytes: int, copy: Callable[[Any], Any]) -> list[Any]:
    """`value` and enough copies to fill `total_bytes`. Taken in turn, none is found in a cache."""
    return [value, *(copy(value) for _ in range(math.ceil(total_bytes / nbytes) - 1))]


def rows_within(expected: Any, tolerance: float) -> Callable[[Any], str | None]:
    """A `Workload.fault` that bounds the relative L2 error of every row."""
    expected = np.asarray(expected, np.float32)

    def fault(result: Any) -> str | None:
        # PyTorch's tensors do not convert to NumPy from a GPU or from bfloat16.
        result = result.float().cpu() if hasattr(result, "cpu") else result
        distance = np.linalg.norm(np.asarray(result).astype(np.float32) - expected, axis=-1)
        worst = np.max(distance / np.linalg.norm(expected, axis=-1))
        return None if worst <= tolerance else f"a row is off by {worst:.1%}, over {tolerance:.1%}"

    return fault
