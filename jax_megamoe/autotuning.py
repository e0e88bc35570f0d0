"""`autotune`: measures the kernels' variants on this machine, and keeps the fastest."""

import dataclasses
import itertools
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jax_megamoe.runtime import tuning_file
from jax_megamoe.runtime.arguments import over_arrays
from jax_megamoe.runtime.kernel_call import Chooser, KernelCall, chosen_by
from jax_megamoe.runtime.tuning import DEFAULT, Tuning, changed_fields

_SETTINGS: dict[str, dict[str, tuple[Any, ...]]] = {
    "moe": {
        "routing": ("unsorted", "sorted", "sorted_together"),
        "band": (2, 4, 16),
        "lead": (0, 1, 2, 4),
        "window": (3, 1024),
    },
    "matmul": {"band": (2, 4, 8, 32)},
}
"""What is tried after the variants, one field at a time."""

_LEAST_GAIN = 0.01  # Less is taken for noise.
_MOST_COPIES, _COPIED_BYTES = 8, 2 << 30
_SPARE_SCRATCH = 256 << 20  # What a candidate may take beyond the default, which is known to fit.
_ROUNDS, _BURST_SECONDS, _LONGEST_BURST = 5, 0.02, 200

Tunings = dict[str, Tuning]
"""By `KernelCall.describe`."""


def autotune(f: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, dict[str, Any]]:
    """Times each candidate variant of each of our Hopper calls in `f`, and keeps the fastest.

    The choices are saved, and programs that are compiled later use them, in any process. It ends by
    clearing JAX's caches, so that this process's programs do too. A candidate that changes the
    result of `f` is refused. With several processes, call it in all of them.

    Args:
        f: A function that `jax.jit` takes. It is compiled once for each candidate, so pass one
            layer rather than a whole model.
        *args: Its arguments, with routing like that of real use.
        **kwargs: Its keyword arguments.

    Returns:
        For each call, the fields of its choice that differ from the defaults.

    Example:
        >>> choices = mm.autotune(mm.mega_moe, x, ids, weights, experts)
        autotune: ...
    """
    search = _Search(_Program(f, args, kwargs))
    if not search.calls:
        print("autotune: f makes no call of a kernel that has variants on this machine")
        return {}
    with tuning_file.lock():
        pass  # A folder that cannot be written should fail before the search, and not after it.
    for number, call in enumerate(search.calls.values(), 1):
        shape = list(call.results["y"].shape)
        title = f"autotune: {call.op} {shape}, call {number} of {len(search.calls)}"
        gain = search.improve(call, title)
        tuning = search.tunings[call.describe()]
        tuning_file.store(call.device(), call.describe(), tuning)
        fields = changed_fields(tuning)
        print(f"{title}: " + (f"{fields}, {gain:.2f}x as fast" if fields else "the default stays"))
    jax.clear_caches()
    return {key: changed_fields(tuning) for key, tuning in search.tunings.items()}


class _Program:
    """`f` on several copies of its arrays, so that neither L2 nor the host sets the pace."""

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._function, arrays = over_arrays(f, args, kwargs)
        count = min(_MOST_COPIES, 1 + _COPIED_BYTES // (1 + sum(a.nbytes for a in arrays.values())))
        self._copies = [arrays, *(jax.tree.map(jnp.copy, arrays) for _ in range(count - 1))]

    def compiled(self, chooser: Chooser) -> Callable[[], Any]:
        on_each = jax.jit(lambda copies: list(map(self._function, copies)))
        with chosen_by(chooser):
            compiled = on_each.lower(self._copies).compile()
        self._copies = jax.device_put(self._copies, compiled.input_shardings[0][0])
        return lambda: compiled(self._copies)


class _Search:
    def __init__(self, program: _Program) -> None:
        self._program = program
        self.calls: dict[str, KernelCall] = {}
        self.tunings: Tunings = {}

        def note(call: KernelCall) -> Tuning:
            self.calls[call.describe()], self.tunings[call.describe()] = call, DEFAULT
            return DEFAULT

        self._best = program.compiled(note)
        self._bits = _bits_of(self._best()) if self.calls else []
        if self.calls and not self._has_the_same_bits(self._best):
            raise ValueError("f gives another result on every run, so no variant can be checked")

    def improve(self, call: KernelCall, title: str) -> float:
        """Returns how many times as fast the program has become."""
        key, first, first_tunings = call.describe(), self._best, self.tunings
        for tuning in self._candidates(call):
            fields = changed_fields(tuning)
            print(f"{title}: trying {fields}", file=sys.stderr, flush=True)
            tried = self.tunings | {key: tuning}
            run = self._program.compiled(lambda call, tried=tried: tried[call.describe()])  # type: ignore[misc]
            if not self._has_the_same_bits(run):
                warnings.warn(
                    f"{title}: refused {fields}, which changes the result or fails", stacklevel=3
                )
            elif _speedup(self._best, run) > 1 + _LEAST_GAIN:
                self._best, self.tunings = run, tried
        # The best of many trials may owe its place to noise, so it has to win a new one too.
        if self._best is not first and (gain := _speedup(first, self._best)) > 1 + _LEAST_GAIN:
            return gain
        self._best, self.tunings = first, first_tunings
        return 1.0

    def _candidates(self, call: KernelCall) -> Iterator[Tuning]:
        """Each differs in one field from the best so far."""
        names: Any = [each.name for each in call.variants() if "timeline" not in each.name]
        most_scratch = min(variant.scratch_bytes for variant in call.variants()) + _SPARE_SCRATCH
        for field, values in ({"variant": names} | _SETTINGS.get(call.op, {})).items():
            for value in values:
                tuning = dataclasses.replace(self.tunings[call.describe()], **{field: value})
                if any(each.scratch_bytes <= most_scratch for each in call.offered(tuning)):
                    yield tuning

    def _has_the_same_bits(self, run: Callable[[], Any]) -> bool:
        try:
            is_same = _bits_of(run()) == self._bits
        except jax.errors.JaxRuntimeError:
            is_same = False
        return bool(_of_every_process(is_same).all())


def _bits_of(result: Any) -> list[bytes]:
    shards = (leaf.addressable_shards for leaf in jax.tree.leaves(result))
    return [np.asarray(shard.data).tobytes() for shard in itertools.chain(*shards)]


def _speedup(before: Callable[[], Any], after: Callable[[], Any]) -> float:
    """They take turns, so that a change of the clock hits both. All processes get one answer."""
    once = _of_every_process(_seconds(before, 1)).max()
    burst = int(np.clip(_BURST_SECONDS / once, 1, _LONGEST_BURST))
    ratios = [_seconds(before, burst) / _seconds(after, burst) for _ in range(_ROUNDS)]
    return float(_of_every_process(statistics.median(ratios)).mean())


def _seconds(run: Callable[[], Any], burst: int) -> float:
    start = time.perf_counter()
    for _ in range(burst):
        result = run()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / burst


def _of_every_process(value: float) -> np.ndarray:
    return multihost_utils.process_allgather(np.float32(value))
