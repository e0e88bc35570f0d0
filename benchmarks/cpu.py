"""Granite 3.1 1B's expert layer on the CPU, with random weights."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_megamoe as mm
from benchmarks import harness, host, layers
from benchmarks.harness import Contender, Step
from benchmarks.report import Section, milliseconds

GRANITE = layers.LayerShape(hidden=1024, intermediate=512, num_experts=32, top_k=8)
TOKENS = (1, 16, 512)


class Format(NamedTuple):
    """`weights` is a float dtype, or a name that `Experts.quantize` takes."""

    weights: Any
    compute_dtype: Any = None
    layout: str = "out_in"


FORMATS = {
    "f32": Format(jnp.float32),
    "bf16": Format(jnp.bfloat16),
    "bf16, in_out": Format(jnp.bfloat16, layout="in_out"),
    "f16": Format(jnp.float16, jnp.float16),
    "fp8": Format("fp8"),
    "fp8 by bf16": Format("fp8", jnp.bfloat16),
    "int8": Format("int8"),
    "int8 by int8": Format("int8", jnp.int8),
    "int4": Format("int4"),
    "int4 by int8": Format("int4", jnp.int8),
    "mxfp4": Format("mxfp4"),
    "mxfp4 by e4m3": Format("mxfp4", jnp.float8_e4m3fn),
    "mxfp4 by int8": Format("mxfp4", jnp.int8),
}

_FORMAT_TOLERANCE = 0.35  # Rounding random weights to 4 bits costs a token about a fifth.
_ROTATED_BYTES = 400_000_000
_NUM_BATCHES = 7  # Prime, so that every copy of the weights meets every routing.


class Batch(NamedTuple):
    x: np.ndarray
    ids: np.ndarray
    weights: np.ndarray


def layer(seconds: float) -> Iterator[Section]:
    """The CPU kernel beside transformers' experts module, in both of its CPU implementations."""
    comparisons = []
    for workload, batches in _workloads():
        peers = [
            Contender(f"{label} {kind}", functools.partial(_transformers, batches, dtype, kind))
            for label, dtype in (("f32", "float32"), ("bf16", "bfloat16"))
            for kind in ("eager", "grouped_mm")
        ]
        comparisons.append(harness.compare(workload, _ours("cpu", batches), peers, seconds))
    yield Section("CPU kernel beside transformers", comparisons, host.machine())


def formats(seconds: float) -> Iterator[Section]:
    """The CPU kernel in each format, beside the machine's limits."""
    comparisons = []
    for name, form in FORMATS.items():
        experts = _experts_in(form)
        expert_bytes, copies = _stored_bytes(experts) / GRANITE.num_experts, _jax_copies(experts)
        function = _layer("cpu", form.compute_dtype)
        for num_tokens in TOKENS:
            batches = _batches(num_tokens, "uniform")
            workload = harness.Workload(
                f"{name}, T = {num_tokens}",
                harness.rows_within(_exact(batches[0]), _FORMAT_TOLERANCE),
                GRANITE.flops(batches[0].ids),
                expert_bytes * float(np.mean([len(np.unique(batch.ids)) for batch in batches])),
            )
            ours = Contender('"cpu"', functools.partial(_jax_step, function, batches, copies))
            comparisons.append(harness.compare(workload, ours, [], seconds))
    yield Section("CPU kernel in each format", comparisons, host.machine())


def reference(seconds: float) -> Iterator[Section]:
    """The reference lowering beside a float32 layer made of `lax.ragged_dot`."""
    comparisons = []
    for workload, batches in _workloads():
        peer = Contender("lax.ragged_dot", functools.partial(_ragged_dot, batches))
        comparisons.append(harness.compare(workload, _ours("reference", batches), [peer], seconds))
    yield Section("Reference lowering beside lax.ragged_dot", comparisons)


def scaling(seconds: float) -> Iterator[Section]:
    """What ten times the tokens cost, in time and in the memory that XLA sets aside."""
    rows = []
    for implementation in ("cpu", "reference"):
        batches = {f"{count:,} tokens": _batches(count, "uniform") for count in (512, 5120)}
        steps = {name: _ours(implementation, some).prepare() for name, some in batches.items()}
        for step in steps.values():
            step(0)
        times = {name: t.median for name, t in harness.time_in_turns(steps, seconds).items()}
        sizes = {name: _memory(implementation, some[0]) for name, some in batches.items()}
        rows.append(_growth(f"{implementation}, time", times, milliseconds))
        rows.append(_growth(f"{implementation}, memory", sizes, lambda n: f"{n / 2**20:.1f} MiB"))
    yield Section("Ten times the tokens", rows=rows)


def _growth(label: str, costs: dict[str, float], show: Callable[[float], str]) -> dict[str, str]:
    few, many = costs.values()
    cells = {name: show(cost) for name, cost in costs.items()}
    return {"Cost": label, **cells, "Ratio": f"{many / few:.1f}x"}


def _memory(implementation: str, batch: Batch) -> int:
    usage = _layer(implementation).lower(*batch, _fp8_copies()[0]).compile().memory_analysis()
    return usage.temp_size_in_bytes + usage.output_size_in_bytes


def _workloads() -> Iterator[tuple[harness.Workload, list[Batch]]]:
    for num_tokens, routing in itertools.product(TOKENS, layers.ROUTINGS):
        batches = _batches(num_tokens, routing)
        workload = harness.Workload(
            f"T = {num_tokens}, {routing}",
            harness.rows_within(_exact(batches[0]), layers.FP8_TOLERANCE),
            GRANITE.flops(batches[0].ids),
            float(np.mean([GRANITE.fp8_weight_bytes(batch.ids) for batch in batches])),
        )
        yield workload, batches


def _batches(num_tokens: int, routing: str) -> list[Batch]:
    x = np.random.default_rng(0).standard_normal((num_tokens, GRANITE.hidden), np.float32)
    return [
        Batch(x.astype(jnp.bfloat16), *layers.random_routing(GRANITE, num_tokens, routing, seed))
        for seed in range(_NUM_BATCHES)
    ]


@functools.cache
def _experts() -> mm.Experts:
    rng = np.random.default_rng(1)
    hidden, intermediate, count, _ = GRANITE
    shapes = [(intermediate, hidden), (intermediate, hidden), (hidden, intermediate)]
    return mm.Experts(*(rng.standard_normal((count, *s), np.float32) / s[1] ** 0.5 for s in shapes))


def _experts_in(form: Format) -> mm.Experts:
    if isinstance(form.weights, str):
        return _experts().quantize(form.weights)
    matrices = jax.tree.leaves(_experts())
    if form.layout == "in_out":
        matrices = [matrix.mT for matrix in matrices]
    return mm.Experts(*(jnp.asarray(w, form.weights) for w in matrices), layout=form.layout)


def _stored_bytes(weights: Any) -> int:
    """`nbytes` counts a 4-bit element as a byte."""
    leaves = jax.tree.leaves(weights)
    return sum(leaf.size * jax.dtypes.itemsize_bits(leaf.dtype) for leaf in leaves) // 8


def _exact(batch: Batch) -> np.ndarray:
    experts, x = _experts(), batch.x.astype(np.float32)
    y = np.zeros_like(x)
    for expert_idx in np.unique(batch.ids):
        tokens, slots = np.nonzero(batch.ids == expert_idx)
        gate, up = (x[tokens] @ matrix[expert_idx].T for matrix in (experts.gate, experts.up))
        rows = (gate / (1 + np.exp(-gate)) * up) @ experts.down[expert_idx].T
        y[tokens] += batch.weights[tokens, slots, None] * rows
    return y


def _on_cpu(tree: Any) -> Any:
    return jax.device_put(tree, jax.devices("cpu")[0])


def _jax_copies(weights: Any) -> list[Any]:
    duplicate = functools.partial(jax.tree.map, jnp.copy)
    return harness.rotation(_on_cpu(weights), _stored_bytes(weights), _ROTATED_BYTES, duplicate)


def _jax_step(function: Callable[..., jax.Array], batches: list[Batch], copies: list[Any]) -> Step:
    batches = _on_cpu(batches)
    return lambda i: function(
        *batches[i % len(batches)], copies[i % len(copies)]
    ).block_until_ready()


@functools.cache
def _fp8_copies() -> list[mm.Experts]:
    return _jax_copies(_experts().quantize())


@functools.cache
def _layer(implementation: str, compute_dtype: Any = None) -> Any:
    options = {"implementation": implementation, "compute_dtype": compute_dtype}
    return jax.jit(functools.partial(mm.mega_moe, **options))


def _ours(implementation: str, batches: list[Batch]) -> Contender:
    return Contender(
        f'"{implementation}"', lambda: _jax_step(_layer(implementation), batches, _fp8_copies())
    )


@functools.cache
def _ragged_dot_copies() -> list[Any]:
    return _jax_copies(layers.ragged_dot_weights(_experts()))


def _ragged_dot(batches: list[Batch]) -> Step:
    return _jax_step(layers.ragged_dot_layer, batches, _ragged_dot_copies())


@functools.cache
def _transformers_copies(dtype: str) -> list[Any]:
    import torch
    from transformers.models.granitemoe import modeling_granitemoe as granite

    config = granite.GraniteMoeConfig(
        hidden_size=GRANITE.hidden,
        intermediate_size=GRANITE.intermediate,
        num_local_experts=GRANITE.num_experts,
        num_experts_per_tok=GRANITE.top_k,
    )
    module, experts = granite.GraniteMoeExperts(config), _experts()
    weights = {"gate_up_proj": np.hstack([experts.gate, experts.up]), "down_proj": experts.down}
    module.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    module = module.to(getattr(torch, dtype)).eval()
    nbytes = sum(parameter.nbytes for parameter in module.parameters())
    return harness.rotation(module, nbytes, _ROTATED_BYTES, copy.deepcopy)


def _transformers(batches: list[Batch], dtype: str, implementation: str) -> Step:
    import torch

    def floats(array: np.ndarray) -> Any:
        return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, dtype))

    copies = _transformers_copies(dtype)
    inputs = [(floats(x), torch.from_numpy(ids).long(), floats(w)) for x, ids, w in batches]

    @torch.inference_mode()
    def step(index: int) -> Any:
        module = copies[index % len(copies)]
        module.config._experts_implementation = implementation
        return module(*inputs[index % len(inputs)])

    return step
