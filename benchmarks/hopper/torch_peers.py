"""Peers built on PyTorch. They read JAX's arrays in place, and are replayed from CUDA graphs.

`torch.compile` fuses what lies between the grouped matmuls, as a serving stack would.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import jax_megamoe as mm
from benchmarks.harness import Step
from benchmarks.hopper import timing
from benchmarks.hopper.layer_data import Case

_FP8 = torch.float8_e4m3fn
_fused = torch.compile(dynamic=True)


def grouped_layer(case: Case) -> Step:
    x, (gate_and_up, down) = _as_torch((case.x, case.model.matrices))

    def layer(ids: Tensor, weights: Tensor) -> Tensor:
        tokens, ends, places = _sort_slots(ids, len(down))
        intermediate = _activate(torch._grouped_mm(x[tokens], gate_and_up, ends))
        return _combine(torch._grouped_mm(intermediate, down, ends), places, weights)

    return _step(layer, _as_torch(case.routings), case.calls)


def scaled_grouped_layer(case: Case) -> Step:
    """With a scale for each row, which is all that PyTorch's grouped FP8 matmul takes on Hopper."""
    x, (gate_and_up, down) = _as_torch((case.x, case.model.fp8_rows))

    def multiply(rows: Sequence[Tensor], matrices: Sequence[Tensor], ends: Tensor) -> Tensor:
        a, b = rows[0].view(_FP8), matrices[0].view(_FP8).mT
        return torch._scaled_grouped_mm(a, b, rows[1], matrices[1], ends, out_dtype=torch.bfloat16)

    def layer(ids: Tensor, weights: Tensor) -> Tensor:
        tokens, ends, places = _sort_slots(ids, len(down[0]))
        intermediate = _activate_to_fp8(multiply(_gather_as_fp8(x, tokens), gate_and_up, ends))
        return _combine(multiply(intermediate, down, ends), places, weights)

    return _step(layer, _as_torch(case.routings), case.calls)


def grouped_product(product: str, *operands: jax.Array) -> Step:
    """`operands` are lhs, rhs, the result's cotangent, and the groups' sizes."""
    lhs, rhs, dy, sizes = _as_torch(operands)
    sides = {"forward": (lhs, rhs), "input gradient": (dy, rhs.mT), "weight gradient": (lhs.T, dy)}
    ends = sizes.cumsum(0, dtype=torch.int32)
    return _step(lambda a, b: torch._grouped_mm(a, b, ends).flatten(0, -2), [sides[product]], 1)


def cublas(x: Any, copies: Sequence[Any], calls: int) -> Step:
    """`x @ w.T` for each `w` of `copies`: in bfloat16, or in FP8 with its block scales."""
    if not isinstance(x, mm.QArray):
        rows = _as_torch(x)
        return _step(lambda w: rows @ w.T, [(w,) for w in _as_torch(copies)], calls)

    # cuBLAS wants x's scales contiguous along the rows.
    codes, scale = _as_torch((x.qvalue.view(jnp.uint8), x.scale.T))

    def multiply(w_codes: Tensor, w_scale: Tensor) -> Tensor:
        a, b = codes.view(_FP8), w_codes.view(_FP8).T
        return torch._scaled_mm(a, b, scale.T, w_scale.T, out_dtype=torch.bfloat16)

    return _step(multiply, _as_torch([(w.qvalue.view(jnp.uint8), w.scale) for w in copies]), calls)


def _sort_slots(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each sorted row's token, where each expert's rows end, and each slot's row."""
    sorted_ids, order = ids.flatten().sort()
    experts = torch.arange(num_experts, dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
    return order // ids.shape[1], ends, places.view(ids.shape)


def _swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.float().chunk(2, dim=1)
    return torch.nn.functional.silu(gate) * up


def _to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scale = rows.abs().amax(dim=1).clamp(min=1e-30) / 448
    return (rows / scale[:, None]).clamp(-448, 448).to(_FP8), scale


@_fused
def _gather_as_fp8(x: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    return _to_fp8(x[tokens].float())


@_fused
def _activate(gate_and_up: Tensor) -> Tensor:
    return _swiglu(gate_and_up).bfloat16()


@_fused
def _activate_to_fp8(gate_and_up: Tensor) -> tuple[Tensor, Tensor]:
    return _to_fp8(_swiglu(gate_and_up))


@_fused
def _combine(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    # Spelt out slot by slot, this is one pointwise kernel and not a reduction.
    slots = range(places.shape[1])
    return sum(weights[:, slot, None] * rows[places[:, slot]] for slot in slots).bfloat16()


def _as_torch(tree: Any) -> Any:
    return jax.tree.map(torch.from_dlpack, jax.block_until_ready(tree))


def _step(function: Callable[..., Tensor], turns: Sequence[Sequence[Tensor]], calls: int) -> Step:
    def run(group: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        return [function(*turn) for turn in group]

    launches = [functools.partial(run, group) for group in timing.in_groups(turns, calls)]
    if not turns[0][0].is_cuda:
        return timing.back_to_back(launches, lambda results: None)
    launches[0]()  # Nothing may compile during a capture.
    pool = torch.cuda.graph_pool_handle()
    replays = [_captured(launch, pool) for launch in launches]
    return timing.back_to_back(replays, lambda results: torch.cuda.synchronize())


def _captured(launch: Callable[[], list[Tensor]], pool: Any) -> Callable[[], list[Tensor]]:
    graph = torch.cuda.CUDAGraph()
    # XLA's threads call CUDA too, which must not end the capture.
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
        results = launch()

    def replay() -> list[Tensor]:
        graph.replay()
        return results

    return replay
