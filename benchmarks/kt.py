"""The CPU kernel beside kt-kernel, the expert layer of KTransformers, with one worker each."""

import functools
import itertools
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax.numpy as jnp
import numpy as np

import jax_megamoe as mm
from benchmarks import harness, host, layers, random_layer
from benchmarks.harness import Comparison, Contender, Missing, Step
from benchmarks.random_layer import TOKENS, Batch, Format
from benchmarks.report import Section

SHAPE = layers.LayerShape(hidden=2048, intermediate=768, num_experts=32, top_k=8)

ROWS = {
    "fp8": [jnp.float8_e4m3fn, jnp.bfloat16],
    "bf16": [jnp.bfloat16],
    "mxfp4": [jnp.bfloat16, jnp.int8],
}
"""Ours, for each format of weights. kt-kernel's are always bf16."""

_TOLERANCES = {"fp8": layers.FP8_TOLERANCE, "bf16": 0.02, "mxfp4": layers.FOUR_BIT_TOLERANCE}
_CLASSES = {
    "fp8": ("AMXFP8_MOE", "AVX2FP8_MOE"),
    "bf16": ("AMXBF16_MOE", "AVX2BF16_MOE"),
    "mxfp4": ("AMXFP4_KGroup_MOE", "AVX2MXFP4_MOE"),
}
"""As its own wrapper chooses: the first that its build for this processor has."""


def layer(seconds: float) -> Iterator[Section]:
    """XLA sizes its thread pool once, so this runs in a new process that starts on one core."""
    cores = os.sched_getaffinity(0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with host.confined_to({max(cores)}):
            section = pool.submit(_on_one_core, cores, seconds)
        yield section.result()


def _on_one_core(all_cores: set[int], seconds: float) -> Section:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # kt-kernel logs there.
    machine = host.machine()
    comparisons = [one for name in ROWS for one in _compare(name, all_cores, seconds)]
    return Section("CPU kernel beside kt-kernel", comparisons, machine)


def _compare(name: str, all_cores: set[int], seconds: float) -> Iterator[Comparison]:
    experts = random_layer.experts_in(SHAPE, Format(jnp.bfloat16 if name == "bf16" else name))
    copies = random_layer.copies(experts)

    @functools.cache
    def peer_copies() -> list[Any]:
        with host.confined_to(all_cores):  # Its caller spins, so its worker needs another core.
            return [_load(name, experts) for _ in copies]

    def peer_step(batches: list[Batch]) -> Step:
        return _step(peer_copies(), batches)

    for rows, num_tokens in itertools.product(ROWS[name], TOKENS):
        label = f"{name} by {np.dtype(rows).name}, T = {num_tokens}"
        batches, function = random_layer.batches(SHAPE, num_tokens), random_layer.layer("cpu", rows)
        workload = random_layer.workload(label, SHAPE, batches, experts, _TOLERANCES[name])
        ours = Contender('"cpu"', functools.partial(random_layer.step, function, batches, copies))
        peer = Contender("kt-kernel", functools.partial(peer_step, batches))
        yield harness.compare(workload, ours, [peer], seconds)


@functools.cache
def _extension_and_pool() -> tuple[Any, Any]:
    try:
        from kt_kernel import kt_kernel_ext
    except ImportError as error:
        raise Missing(f"{error}; docs/reference/performance.md says how to install it") from error
    config = kt_kernel_ext.WorkerPoolConfig()
    config.subpool_count, config.subpool_numa_map, config.subpool_thread_count = 1, [0], [1]
    return kt_kernel_ext, kt_kernel_ext.CPUInfer(config)


def _load(name: str, experts: mm.Experts) -> Any:
    """A layer with its own, repacked copy of the weights."""
    extension, pool = _extension_and_pool()
    config = extension.moe.MOEConfig(
        SHAPE.num_experts, SHAPE.top_k, SHAPE.hidden, SHAPE.intermediate
    )
    config.pool, config.max_len = pool.backend_, max(TOKENS)
    if isinstance(experts.gate, mm.QArray):
        config.quant_config.bits = 4 if name == "mxfp4" else 8
        config.quant_config.group_size = experts.gate.block_shape[-1]
    arrays = {
        f"{matrix}_{part}": array
        for matrix in ("gate", "up", "down")
        for part, array in _as_stored(getattr(experts, matrix)).items()
    }
    for field, array in arrays.items():
        setattr(config, field, [[expert.ctypes.data for expert in array]])
    kind = next(kind for kind in _CLASSES[name] if hasattr(extension.moe, kind))
    moe, order = getattr(extension.moe, kind)(config), np.arange(SHAPE.num_experts, dtype=np.int64)
    pool.submit(moe.load_weights_task(order.ctypes.data))
    pool.sync()
    return moe


def _as_stored(matrix: Any) -> dict[str, np.ndarray]:
    if not isinstance(matrix, mm.QArray):
        return {"projs": np.asarray(matrix)}
    codes, scales = np.asarray(matrix.qvalue).view(np.uint8), np.asarray(matrix.scale)
    if matrix.dtype == jnp.float4_e2m1fn:
        codes, scales = codes[..., ::2] | codes[..., 1::2] << 4, scales.astype(jnp.bfloat16)
    return {"projs": codes, "scales": scales}


def _step(copies: list[Any], batches: list[Batch]) -> Step:
    y = np.empty_like(batches[0].x)
    inputs = [(ids.astype(np.int64), weights, x) for x, ids, weights in batches]
    count = np.array([len(y)], np.int32)

    def step(index: int) -> np.ndarray:
        addresses = [array.ctypes.data for array in (*inputs[index % len(inputs)], y)]
        copies[index % len(copies)].forward(count.ctypes.data, SHAPE.top_k, *addresses, False)
        return y

    return step
