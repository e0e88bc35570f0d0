"""What this machine's processor can do, measured."""

import contextlib
import functools
import importlib.util
import os
import pathlib
import platform
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Step, best_seconds
from benchmarks.report import Machine
from jax_megamoe.runtime import native

CORES = len(os.sched_getaffinity(0))

_KERNEL = native.load("cpu")
INSTRUCTION_SET = os.environ.get("BENCHMARK_INSTRUCTION_SET", _KERNEL.instruction_sets()[0])
_KERNEL.use_instruction_set(INSTRUCTION_SET)

READ_BYTES = 1 << 29
_MATMUL_SIDE = 2048


@functools.cache
def machine() -> Machine:
    model = re.search(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text("utf-8"))
    description = (
        f"{CORES} core{'s' * (CORES > 1)} of {model[1] if model else platform.machine()} "
        f"({INSTRUCTION_SET}), jax {jax.__version__}"
    )
    return Machine(description, _read_bandwidth(), 2 * _MATMUL_SIDE**3 / _matmul_seconds(), "read")


@contextlib.contextmanager
def confined_to(cores: set[int]) -> Iterator[None]:
    """Threads and processes that start meanwhile stay on these cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextlib.contextmanager
def reading() -> Iterator[Step]:
    """A step in which all cores together read `READ_BYTES`.

    NumPy's maximum of floats is one vector loop, which waits for nothing but memory.
    """
    parts = np.ones((CORES, READ_BYTES // CORES // 4), np.float32)
    with ThreadPoolExecutor(CORES) as pool:
        yield lambda _: [*pool.map(np.max, parts)]


def _read_bandwidth() -> float:
    with reading() as read:
        return READ_BYTES / best_seconds(read)


def _matmul_seconds() -> float:
    """The best of XLA in float32 and, since it uses bfloat16 instructions, PyTorch in that."""
    square = jnp.ones((_MATMUL_SIDE, _MATMUL_SIDE), jnp.float32)
    seconds = best_seconds(lambda _: (square @ square).block_until_ready())
    if importlib.util.find_spec("torch"):
        import torch

        # Without those instructions the product would take minutes.
        if torch.ops.mkldnn._is_mkldnn_bf16_supported():
            narrow = torch.ones(square.shape, dtype=torch.bfloat16)
            seconds = min(seconds, best_seconds(lambda _: narrow @ narrow.T))
    return seconds
