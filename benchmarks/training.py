"""Training steps of Granite 3.1 1B's expert layer on the CPU, with random weights."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_megamoe as mm
from benchmarks import harness, host, random_layer, transformers_peer
from benchmarks.harness import Contender, Step
from benchmarks.random_layer import GRANITE, Batch, Format
from benchmarks.report import Section, milliseconds

TOKENS, RANK = 512, 8

# A turn must hold several steps, since the first after another contender's finds its memory cold.
_LONGER = 6

_TOLERANCE = 0.03  # Of a row of x's gradient. transformers rounds every step to bfloat16.

_FROZEN = ("fp8", "int8", "int4", "mxfp4", "mxfp8", "nvfp4")
_FORWARD = jax.jit(lambda *arguments: (mm.mega_moe(*arguments),))


def step(seconds: float) -> Iterator[Section]:
    """The result, and the gradients of x, the routing weights and the experts, in bfloat16."""
    x, ids, weights, experts = arguments = _arguments()
    exact = _gradients((0,), "reference")(x.astype(jnp.float32), ids, weights, experts, None)[0]
    flops = 3 * GRANITE.flops(np.asarray(ids))
    workload = harness.Workload(f"T = {TOKENS}", harness.rows_within(exact, _TOLERANCE), flops)
    ours = Contender('"cpu"', lambda: _step(_gradients((0, 2, 3), "cpu"), *arguments, None))
    comparison = harness.compare(
        workload, ours, transformers_peer.contenders(_transformers), _LONGER * seconds
    )
    yield Section("Training step beside transformers", [comparison], host.machine())
    row = _beside_forward(_step(_FORWARD, *arguments), "Step", ours.prepare(), _LONGER * seconds)
    yield Section(f"Training step in forward passes, T = {TOKENS}", rows=[row])


def lora(seconds: float) -> Iterator[Section]:
    """The result, and the gradients of x, the routing weights and three adapters."""
    *tokens, floats = _arguments()
    rows = []
    for name in ("bf16", *_FROZEN):
        experts = floats if name == "bf16" else floats.quantize(name)
        forward = _step(_FORWARD, *tokens, experts)
        train = _step(_gradients((0, 2, 4), "cpu"), *tokens, experts, _adapters())
        row = _beside_forward(forward, "LoRA step", train, 2 * seconds)
        rows.append({"Frozen experts": name, **row})
    yield Section(f"LoRA step of rank {RANK}, T = {TOKENS}", rows=rows)
    int4 = floats.quantize("int4")
    rows = [row for dtype in ("float32", "bfloat16") for row in _tuned(int4, dtype, seconds)]
    yield Section(f"Forward pass over int4, with adapters of rank {RANK}", rows=rows)


def _tuned(experts: mm.Experts, dtype: str, seconds: float) -> Iterator[dict[str, str]]:
    """The adapters are rotated with their experts, so that neither is found in a cache."""
    tuned = random_layer.copies((experts, jax.tree.map(lambda w: w.astype(dtype), _adapters())))
    half = len(tuned) // 2  # So the two sides take different copies in each round.
    plain = [(each, None) for each, _ in tuned[half:] + tuned[:half]]
    for num_tokens in (1, TOKENS):
        batches = random_layer.batches(GRANITE, num_tokens)
        forward, other = (random_layer.step(_layer, batches, each) for each in (plain, tuned))
        row = _beside_forward(forward, "With adapters", other, seconds)
        yield {"Work": f"{dtype} adapters, T = {num_tokens}", **row}


@jax.jit
def _layer(x: Any, ids: Any, weights: Any, pair: tuple[mm.Experts, mm.LoRA | None]) -> jax.Array:
    return mm.mega_moe(x, ids, weights, pair[0], lora=pair[1])


def _beside_forward(forward: Step, name: str, other: Step, seconds: float) -> dict[str, str]:
    steps = {"Forward": forward, name: other}
    for each in steps.values():
        each(0)
    times = harness.time_call_by_call(steps, seconds)
    cells = {key: milliseconds(float(np.median(taken))) for key, taken in times.items()}
    return cells | {"Ratio": f"{harness.median_ratio(times[name], times['Forward']):.2f}x"}


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _adapter(inputs: int, outputs: int) -> tuple[jax.Array, jax.Array]:
    a, b = _normal(GRANITE.num_experts, RANK, inputs), _normal(GRANITE.num_experts, outputs, RANK)
    return jnp.asarray(a / inputs**0.5), jnp.asarray(b / 100)


@functools.cache
def _adapters() -> mm.LoRA:
    inward, outward = (GRANITE.hidden, GRANITE.intermediate), (GRANITE.intermediate, GRANITE.hidden)
    return mm.LoRA(_adapter(*inward), _adapter(*inward), _adapter(*outward))


def _batch() -> Batch:
    return random_layer.batches(GRANITE, TOKENS)[0]


@functools.cache
def _arguments() -> tuple[jax.Array, jax.Array, jax.Array, mm.Experts]:
    return *jax.device_put(_batch()), random_layer.experts_in(GRANITE, Format(jnp.bfloat16))


def _gradients(argnums: tuple[int, ...], implementation: str) -> Callable[..., Any]:
    def loss(x: Any, ids: Any, weights: Any, experts: mm.Experts, lora: Any) -> jax.Array:
        y = mm.mega_moe(x, ids, weights, experts, lora=lora, implementation=implementation)
        return (y.astype(jnp.float32) ** 2).sum() / 2

    return jax.jit(jax.grad(loss, argnums))


def _step(function: Callable[..., Any], *arguments: Any) -> Step:
    return lambda index: jax.block_until_ready(function(*arguments))[0]


def _transformers(dtype: str, implementation: str) -> Step:
    import torch

    module = transformers_peer.module(dtype)
    module.config._experts_implementation = implementation
    x, ids, weights = transformers_peer.inputs(_batch(), dtype)
    leaves = [x.requires_grad_(), weights.requires_grad_(), *module.parameters()]

    def train(index: int) -> Any:
        y = module(x, ids, weights)
        return torch.autograd.grad(y, leaves, y.detach())[0]

    return train
