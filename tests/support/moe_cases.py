"""Random layers as NumPy arrays, which follow a test to whichever device it runs on."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_megamoe as mm
from jax_megamoe.moe.arithmetic import Arithmetic
from support import oracle, tolerance
from support.bounded import Bounded

FP8_FORMAT = Arithmetic(np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e4m3fn))
"""Of `random_case`, for tests that make a kernel's call themselves."""


@functools.cache
def float_experts(count, hidden, intermediate, *, bias=False, seed=0):
    """Blocks differ in size by up to four times, so a scale from the wrong block shows."""
    rng = np.random.default_rng([seed, count, hidden, intermediate])

    def matrix(rows, depth):
        sizes = rng.uniform(0.5, 2, (count, -(-rows // 128), -(-depth // 128)))
        sizes = sizes.repeat(128, 1).repeat(128, 2)[:, :rows, :depth].astype(np.float32)
        return rng.standard_normal((count, rows, depth), np.float32) * sizes / depth**0.5

    matrices = [matrix(intermediate, hidden), matrix(intermediate, hidden)]
    matrices.append(matrix(hidden, intermediate))
    widths = (intermediate, intermediate, hidden) if bias else ()
    return mm.Experts(*matrices, *(rng.standard_normal((count, n), np.float32) for n in widths))


@functools.cache
def fp8_experts(*args, **kwargs):
    return to_numpy(float_experts(*args, **kwargs).quantize())


def random_lora(experts, dtypes=(np.float32, np.float32), **ranks):
    """Adapters of these ranks, such as `up=8`. Each adds about as much as its matrix does."""
    rng = np.random.default_rng(list(ranks.values()))

    def pair(name, rank):
        inputs, outputs = (experts.hidden, experts.intermediate)[:: -1 if name == "down" else 1]
        a = rng.standard_normal((experts.num_experts, rank, inputs)) / inputs**0.5
        b = rng.standard_normal((experts.num_experts, outputs, rank)) / rank**0.5
        return a.astype(dtypes[0]), b.astype(dtypes[1])

    return mm.LoRA(**{name: pair(name, rank) for name, rank in ranks.items()}, scale=0.7)


def to_numpy(tree):
    return jax.tree.map(np.array, tree)


def stack(layers):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *layers)


@dataclasses.dataclass
class Case:
    x: np.ndarray
    ids: np.ndarray
    weights: np.ndarray
    experts: mm.Experts
    shared: mm.Experts | None = None
    activation: object = dataclasses.field(default_factory=mm.SwiGLU)
    compute_dtype: object = None
    lora: mm.LoRA | None = None

    @property
    def args(self):
        return self.x, self.ids, self.weights, self.experts

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def with_lora(self, **options):
        """As `random_lora`."""
        return self.but(lora=random_lora(self.experts, **options))

    def without_gate(self):
        experts, shared = (
            stack and dataclasses.replace(stack, gate=None, gate_bias=None)
            for stack in (self.experts, self.shared)
        )
        return self.but(experts=experts, shared=shared, activation=mm.ReLU2())

    def run(self, implementation, **options):
        names = "activation", "shared", "compute_dtype", "lora"
        own = {name: getattr(self, name) for name in names}
        return np.asarray(mm.mega_moe(*self.args, implementation=implementation, **own | options))

    def oracle(self, **options):
        return oracle.Layer(**vars(self), **options)

    def expected(self):
        return self.oracle().result().value

    def check(self, y, implementation, *, partial_sums=0):
        """Holds y to the implementation's tolerance: its elements, its tokens and its bias.

        `partial_sums` is the number of ranks whose results XLA's collectives add in y's dtype.
        """
        stacks = [stack for stack in (self.experts, self.shared) if stack is not None]
        every = [oracle.rows_of(self.x, stack, self.compute_dtype) for stack in stacks]
        rows = max(every, key=lambda rows: tolerance.worst_token(0, rows))
        y, allowed = np.asarray(y), tolerance.of(implementation, rows)
        roundoff = tolerance.unit_roundoff(y.dtype)
        expected = self.oracle(arithmetic=allowed.arithmetic).result(partial_sums * roundoff)
        noise = roundoff / 2 * np.sqrt(1 + partial_sums)
        worst = np.hypot(tolerance.worst_token(self.experts.intermediate, rows), 2 * noise)
        tolerance.assert_elements_within(y, expected)
        tolerance.assert_tokens_close(y, expected.value, (np.hypot(allowed.median, noise), worst))
        tolerance.assert_unbiased(y, expected.value, allowed.bias, noise)

    def expected_gradients(self, dy, implementation):
        """`Bounded` gradients of x, the weights, and the fields of the two sets of experts."""
        rows = oracle.rows_of(self.x, self.experts, self.compute_dtype)
        return self.oracle(arithmetic=tolerance.of(implementation, rows).arithmetic).gradients(dy)

    def check_gradients(self, gradients, dy, implementation):
        """`gradients` are those of `(x, weights, experts, shared)`, or of the first two alone."""
        primals = self.x, self.weights, self.experts, self.shared
        expected = self.expected_gradients(Bounded.exactly(dy), implementation)
        assert len(gradients) in (2, 4)
        for actual, primal, wanted in zip(gradients, primals, expected, strict=False):
            assert_gradient(actual, primal, wanted)


def assert_gradient(actual, primal, expected):
    """Of an array, or of `Experts`, whose float fields `expected` holds by name."""
    if isinstance(expected, dict):
        for name, field in expected.items():
            assert_gradient(getattr(actual, name), getattr(primal, name), field)
    else:
        assert actual.dtype == primal.dtype
        tolerance.assert_gradient_within(actual, expected)


def random_case(
    tokens=24,
    hidden=256,
    intermediate=256,
    experts=8,
    top_k=2,
    *,
    dtype=jnp.bfloat16,
    bias=False,
    seed=0,
):
    rng = np.random.default_rng(seed)
    sizes = rng.uniform(0.5, 2, (tokens, -(-hidden // 128))).repeat(128, 1)[:, :hidden]
    x = (rng.standard_normal((tokens, hidden)) * sizes).astype(dtype)
    ids = rng.integers(0, experts, (tokens, top_k), np.int32)
    weights = rng.uniform(0.1, 1, (tokens, top_k)).astype(np.float32)
    return Case(x, ids, weights, fp8_experts(experts, hidden, intermediate, bias=bias))
