"""The expert layer and its gradients in float64 NumPy. It shares no code with the package."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from support.bounded import Arithmetic, Bounded, apply, product


def round_to_e4m3(v):
    """Nearest, ties to even, saturating."""
    step = 2.0 ** (np.maximum(np.frexp(v)[1] - 1, -6) - 3)
    return np.clip(np.rint(v / step) * step, -448, 448)


def round_to_bf16(v):
    fraction, exponent = np.frexp(v)
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


def round_to_f16(v):
    with np.errstate(over="ignore"):
        return v.astype(np.float16).astype(float)


def round_to_int8(v):
    return np.clip(np.rint(v), -127, 127)


def fake_quantize(matrix, arithmetic, block=(1, 128), rounding=round_to_e4m3, largest=448):
    """Each block of a `Bounded` matrix goes to codes and back. Scale and quotient are float32."""

    def block_max(array):
        for axis, size in enumerate(block):
            runs = np.arange(array.shape[axis])
            array = np.maximum.reduceat(array, runs[::size], axis).take(runs // size, axis)
        return np.maximum(array, np.float32(1e-30))

    narrow = matrix.value.astype(np.float32)
    amax = block_max(abs(narrow))
    scale = amax * np.float32(1 / largest)
    drift = block_max(abs(narrow) + matrix.slack) / amax - 1
    quotient = Bounded((narrow / scale).astype(float), matrix.slack / scale)
    codes = quotient.widened(drift + arithmetic.division).rounded(rounding)
    # XLA makes a product with the reciprocal of this division, which now and then is another code.
    other_codes = rounding((narrow * (1 / scale)).astype(float))
    codes.slack = np.maximum(codes.slack, abs(other_codes - codes.value))
    return codes * Bounded(scale.astype(float), scale * drift)


@np.errstate(invalid="ignore")
def values(array, index=()):
    """A float array, or codes less their zero points times their scales, as float64."""
    if not hasattr(array, "qvalue"):
        return np.asarray(array)[index].astype(float)
    codes = np.asarray(array.qvalue)[index].astype(float)

    def spread(grid):
        grid = np.broadcast_to(grid, array.shape[:-2] + grid.shape[-2:])[index].astype(float)
        for axis in (-2, -1):
            blocks = np.arange(codes.shape[axis]) // array.block_shape[axis]
            grid = grid.take(blocks, axis) if grid.shape[axis] > 1 else grid
        return grid

    if getattr(array, "outer_scale", None) is not None:
        return codes * spread(np.asarray(array.block_scale)) * spread(np.asarray(array.outer_scale))
    offsets = 0 if array.zero_point is None else spread(np.asarray(array.zero_point))
    return (codes - offsets) * spread(np.asarray(array.scale))


def _sigmoid(v):
    return 0.5 + 0.5 * np.tanh(v / 2)


def activate(activation, gate, up):
    """Reads only the class name and the fields of one of the package's activations."""
    match type(activation).__name__:
        case "ReLU2":
            return np.maximum(up, 0) ** 2
        case "GeGLU":
            inner = np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)
            return 0.5 * gate * (1 + np.tanh(inner)) * up
        case "SiTU":
            b1, b2 = activation.gate_beta, activation.up_beta
            return b1 * np.tanh(gate / b1) * _sigmoid(gate) * b2 * np.tanh(up / b2)
        case "SwiGLU":
            limit = np.inf if activation.limit is None else activation.limit
            gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
            return gate * _sigmoid(activation.alpha * gate) * (up + activation.up_offset)
    return gate * _sigmoid(gate) * up


def _slope(function, along_gate, along_up):
    """A partial derivative, by central differences."""
    dg, du = 1e-6 * along_gate, 1e-6 * along_up
    return lambda g, u: (function(g + dg, u + du) - function(g - dg, u - du)) / 2e-6


def _kept(matrix, arithmetic):
    return matrix


def _to(rounding):
    return lambda matrix, arithmetic: matrix.rounded(rounding)


def _decoded_to(rounding, underflow=0.0):
    """Hopper's tensor cores take a weight, which is a code times a scale, in the rows' dtype."""

    def decode(matrix, arithmetic):
        if not arithmetic.rounds_weights:
            return matrix
        return Bounded(matrix.value, 2**-15 * abs(matrix.value) + underflow).rounded(rounding)

    return decode


class Roundings(NamedTuple):
    """What a format does to float weights, to quantised ones, to rows, and to a slot's result."""

    masters: Callable = _kept
    codes: Callable = _kept
    rows: Callable = _kept
    slots: Callable = _kept


_BF16, _F16 = _to(round_to_bf16), _to(round_to_f16)
ROUNDINGS = {
    "float32": Roundings(),
    "bfloat16": Roundings(_BF16, _decoded_to(round_to_bf16), _BF16, _BF16),
    "float16": Roundings(_F16, _decoded_to(round_to_f16, 2**-22), _F16, _F16),
    "float8_e4m3fn": Roundings(
        functools.partial(fake_quantize, block=(128, 128)), _kept, fake_quantize, _BF16
    ),
    "int8": Roundings(
        rows=functools.partial(fake_quantize, rounding=round_to_int8, largest=127), slots=_BF16
    ),
}
"""By the dtype of the rows."""


def decoded(stored, rows, arithmetic, index=()):
    """Quantised weights, as they meet rows of that dtype."""
    matrix = Bounded.exactly(values(stored, index))
    is_exact = arithmetic.scales_sums and getattr(stored, "outer_scale", None) is not None
    return matrix if is_exact else ROUNDINGS[rows].codes(matrix, arithmetic)


_ROUNDOFFS = {"float32": 0, "bfloat16": 2**-8, "float16": 2**-11}


def _dtype_of_tokens(x):
    return "bfloat16" if hasattr(x, "qvalue") else x.dtype.name


def rows_of(x, experts, compute_dtype):
    """The name of the rows' dtype."""
    if compute_dtype is not None:
        return np.dtype(compute_dtype).name
    tokens, up = _dtype_of_tokens(x), experts.up
    if not hasattr(up, "qvalue"):
        return tokens if up.dtype.name == tokens else "float32"
    sizes = zip(up.block_shape[-2:], up.shape[-2:], strict=True)
    in_blocks = all(extent == 128 or extent >= length for extent, length in sizes)
    return "float8_e4m3fn" if up.dtype.name == "float8_e4m3fn" and in_blocks else tokens


class _Pass:
    """One expert on its rows. Derivatives take every rounding as the identity."""

    def __init__(self, layer, experts, e, tokens, lora=None):
        self.experts, self.e, self.lora, self.arithmetic = experts, e, lora, layer.arithmetic
        # Only the matrices are multiplied in FP8, where Hopper's sums are short.
        in_float32 = self.arithmetic._replace(accumulator=min(self.arithmetic.accumulator, 2**-18))
        self.times = functools.partial(product, arithmetic=in_float32)
        self.activation = functools.partial(activate, layer.activation)
        rows = rows_of(layer.x, experts, layer.compute_dtype)
        self.roundings = roundings = ROUNDINGS[rows]
        self.backward_dtype = rows if rows in _ROUNDOFFS else _dtype_of_tokens(layer.x)
        names = ("up", "down") if experts.gate is None else ("gate", "up", "down")
        self.matrices = {name: self._matrix(name, rows) for name in names}
        self.rows = roundings.rows(tokens, self.arithmetic)
        self.up = self._project(self.rows, "up")
        self.gate = self.up if experts.gate is None else self._project(self.rows, "gate")
        self.intermediate = self._activated(self.gate, self.up)
        self.result = roundings.slots(self._project(self.intermediate, "down"), self.arithmetic)
        self.has_codes = hasattr(experts.up, "qvalue") or rows == "float8_e4m3fn"
        self.roundoff = _ROUNDOFFS[self.backward_dtype]

    def pull_back(self, dy, weights):
        """The gradients of the rows, of their weights, and of each field of the expert by name."""
        assert self.lora is None and "gate" in self.matrices, "support/dense.py has these gradients"
        times = self.times
        decoded = self.roundoff * self.has_codes
        gate, up, down = (matrix.widened(decoded) for matrix in self.matrices.values())
        dy, rows = self._narrowed(dy), self._narrowed(self.rows)

        # The backward pass has gate and up in its own dtype, and activates those.
        kept = [
            ROUNDINGS[self.backward_dtype].rows(v, self.arithmetic) for v in (self.gate, self.up)
        ]
        intermediate = self._activated(*kept)

        unweighted = times(dy, down)
        columns = Bounded.exactly(np.ones(down.value.shape[1]))
        dweights = times(unweighted * intermediate, columns)
        if self.experts.down_bias is not None:
            dweights += times(dy, Bounded.exactly(values(self.experts.down_bias, index=self.e)))
        size = (1 + abs(self.gate.value)) * (1 + abs(self.up.value))
        dgate, dup = (
            self._narrowed(weights * unweighted * self._of(slope, size, *kept))
            for slope in (_slope(self.activation, 1, 0), _slope(self.activation, 0, 1))
        )

        fields, ones = {}, Bounded.exactly(np.ones(len(dy.value)))
        dresult = self._narrowed(weights * dy)
        sides = {"gate": (dgate, rows), "up": (dup, rows), "down": (dresult, intermediate)}
        for name, (doutput, inputs) in sides.items():
            matrix = times(doutput.T, inputs)
            fields[name] = matrix.T if self.experts.layout == "in_out" else matrix
            fields[f"{name}_bias"] = times(ones, doutput)
        # Each product's result is rounded, and so are the sums by branch and by rank.
        drows = (times(*pair).widened(3 * self.roundoff) for pair in ((dgate, gate), (dup, up)))
        return functools.reduce(Bounded.__add__, drows), dweights, fields

    def _narrowed(self, factor):
        """As a factor of the backward pass."""
        return factor.widened(self.roundoff)

    def _matrix(self, name, rows):
        stored = getattr(self.experts, name)
        if hasattr(stored, "qvalue"):
            matrix = decoded(stored, rows, self.arithmetic, self.e)
        else:
            matrix = Bounded.exactly(values(stored, self.e))
            matrix = self.roundings.masters(matrix, self.arithmetic)
        return matrix.T if self.experts.layout == "in_out" else matrix

    def _project(self, rows, name):
        result = product(rows, self.matrices[name].T, self.arithmetic)
        if pair := self.lora and getattr(self.lora, name):
            result = (result + self._update(rows, *pair)).widened(self.arithmetic.elementwise)
        if (bias := getattr(self.experts, f"{name}_bias")) is None:
            return result
        total = result + Bounded.exactly(values(bias, index=self.e))
        return total.widened(self.arithmetic.elementwise)

    def _update(self, rows, a, b):
        """What an adapter adds. Each factor of its two products is in the backward pass's dtype."""
        narrow = functools.partial(ROUNDINGS[self.backward_dtype].rows, arithmetic=self.arithmetic)
        a, b = (narrow(Bounded.exactly(values(factor, self.e))) for factor in (a, b))
        low = narrow(self.times(narrow(rows.widened(self.arithmetic.elementwise)), a.T))
        scale = Bounded.exactly(self.lora.scale).widened(self.arithmetic.elementwise)
        return self.times(low, b.T) * scale

    def _activated(self, gate, up):
        exact = self._of(self.activation, abs(gate.value * up.value), gate, up)
        return self.roundings.rows(exact, self.arithmetic)

    def _of(self, function, size, gate, up):
        """`size` is that of the terms that may cancel inside the function, as 1 + tanh does."""
        result = apply(function, gate, up)
        result.slack += self.arithmetic.elementwise * (abs(result.value) + size)
        return result


@dataclasses.dataclass
class Layer:
    """`mega_moe`'s arguments, with x as `[T, H]`, and the arithmetic that its slack allows for."""

    x: object
    ids: object
    weights: object
    experts: object
    shared: object = None
    activation: object = None
    compute_dtype: object = None
    lora: object = None
    arithmetic: Arithmetic = dataclasses.field(default_factory=Arithmetic)

    @np.errstate(invalid="ignore", over="ignore")
    def result(self, sum_error=0.0):
        """`sum_error` is what adding up the ranks' partial results may cost each term."""
        y = Bounded.zeros(self.x.shape)
        for tokens, _, weights, one in self._passes():
            y.add_at(tokens, (weights * one.result).widened(sum_error))
        return y

    def activation_inputs(self):
        """For each expert: whether it is shared, its tokens and their slots, and gate and up."""
        for tokens, slots, _, one in self._passes():
            inputs = {name: getattr(one, name) for name in one.matrices if name != "down"}
            yield slots is None, (tokens, one.e if slots is None else slots), inputs

    def gradients(self, dy):
        """Of x, the routing weights, and the float fields of the routed and the shared experts."""
        dx, dweights = Bounded.zeros(self.x.shape), Bounded.zeros(self.weights.shape)
        dexperts, dshared = _zero_fields(self.experts), _zero_fields(self.shared)
        for tokens, slots, weights, one in self._passes():
            drows, dslots, fields = one.pull_back(dy[tokens], weights)
            dx.add_at(tokens, drows)
            for name, total in (dshared if slots is None else dexperts).items():
                total.add_at(one.e, fields[name])
            if slots is not None:
                dweights.add_at((tokens, slots), dslots)
        return dx, dweights, dexperts, dshared

    def _passes(self):
        """Each expert's tokens, slots, weights and pass. Shared experts have no slots."""
        x = Bounded.exactly(values(self.x))
        weights = Bounded.exactly(values(self.weights)).widened(self.arithmetic.elementwise)
        for e in range(self.experts.up.shape[0]):
            tokens, slots = np.nonzero(np.asarray(self.ids) == e)
            if len(tokens):
                one = _Pass(self, self.experts, e, x[tokens], self.lora)
                yield tokens, slots, weights[tokens, slots, None], one
        whole = Bounded.exactly(1).widened(self.arithmetic.elementwise)
        for e in range(0 if self.shared is None else self.shared.up.shape[0]):
            yield np.arange(len(x.value)), None, whole, _Pass(self, self.shared, e, x)


def _zero_fields(experts):
    fields = {} if experts is None else vars(experts)
    floats = {name: f for name, f in fields.items() if hasattr(f, "astype")}
    return {name: Bounded.zeros(field.shape) for name, field in floats.items()}


def moe(*args, **options):
    """The layer with its format's roundings, and no others."""
    return Layer(*args, **options).result().value
