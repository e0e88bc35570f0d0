"""Plain products beside cuBLAS."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_megamoe as mm
from benchmarks import harness, layers
from benchmarks.harness import Contender, Step
from benchmarks.hopper import device, timing
from benchmarks.hopper.layer_data import normal
from benchmarks.hopper.plan import FULL, Gemm, Plan
from benchmarks.report import Machine, Section
from jax_megamoe.runtime import tuning

FORMATS = {"block FP8": jnp.float8_e4m3fn, "bf16": jnp.bfloat16}

_TOLERANCE = 2**-7  # Neighbouring bfloat16 values.


@dataclasses.dataclass(frozen=True)
class Case:
    x: Any
    copies: list[Any]
    """Of w, as `[n, k]`."""
    workload: harness.Workload
    calls: int

    def ours(self, implementation: str, **overrides: object) -> Step:
        """`overrides` are fields of `tuning.Tuning`."""

        def multiply(x: Any, w: Any) -> jax.Array:
            with tuning.tuned(**overrides):
                return mm.matmul(x, w, transpose_w=True, implementation=implementation)

        return timing.jax_step(multiply, self.x, self.copies, self.calls)


def beside_cublas(seconds: float, plan: Plan = FULL) -> Iterator[Section]:
    for name, dtype in FORMATS.items():
        machine, comparisons = device.machine(plan, dtype), []
        for case in cases(name, plan, machine):
            ours = Contender("matmul", functools.partial(case.ours, plan.implementation))
            peer = timing.forgiving("cuBLAS", _cublas, case)
            comparisons.append(harness.compare(case.workload, ours, [peer], seconds))
        yield Section(f"GEMM in {name}, m x n x k", comparisons, machine, with_tflops=True)


def cases(format_name: str, plan: Plan, machine: Machine) -> Iterator[Case]:
    for gemm in plan.gemms:
        if gemm.format != format_name:
            continue
        x, w = operands(gemm)
        copies = layers.copies(w, plan.rotated_bytes)
        workload = harness.Workload(
            f"{gemm.m} x {gemm.n} x {gemm.k}",
            timing.checked_rows_within(_expected(x, w), _TOLERANCE),
            2 * gemm.m * gemm.n * gemm.k,
            layers.stored_bytes((x, w)) + 2 * gemm.m * gemm.n,
        )
        yield Case(x, copies, workload, timing.calls_per_launch(workload, machine))


@functools.partial(jax.jit, static_argnums=0)
def operands(gemm: Gemm) -> tuple[Any, Any]:
    x, w = normal(0, (gemm.m, gemm.k)), normal(1, (gemm.n, gemm.k))
    if gemm.format == "bf16":
        return x, w
    dtype = FORMATS[gemm.format]
    return mm.quantize(x, dtype, (1, 128)), mm.quantize(w, dtype, (128, 128))


@functools.partial(jax.jit, compiler_options=timing.CUBLAS)
def _expected(x: Any, w: Any) -> jax.Array:
    x, w = (mm.dequantize(q) if isinstance(q, mm.QArray) else q.astype("float32") for q in (x, w))
    return jnp.matmul(x[timing.checked_rows(len(x))], w.T, precision="highest")


def _cublas(case: Case) -> Step:
    from benchmarks.hopper import torch_peers

    return torch_peers.cublas(case.x, case.copies, case.calls)
