"""The expert layer and its gradients in float64 NumPy. It shares no code with the package."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from support.bounded import Arithmetic, Bounded, apply, product

# The 127 non-negative e4m3 values, from the format's definition.
_E4M3 = np.array([(m / 8 + (e > 0)) * 2.0 ** (max(e, 1) - 7) for e in range(16) for m in range(8)])
_E4M3 = _E4M3[:-1]


def round_to_e4m3(v):
    """Nearest, ties to even, saturating."""
    step = 2.0 ** (np.maximum(np.frexp(v)[1] - 1, -6) - 3)
    return np.clip(np.rint(v / step) * step, -448, 448)


def round_to_bf16(v):
    fraction, exponent = np.frexp(v)
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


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


def fake_quantize_rows(rows):
    """Each run of 128 channels goes to e4m3 and back."""
    matrix = Bounded.exactly(rows.reshape(-1, rows.shape[-1]))
    return fake_quantize(matrix, Arithmetic()).value.reshape(rows.shape)


def values(array, block_rows=128, index=()):
    """A float array, or e4m3 codes times their block scales, as float64."""
    if not hasattr(array, "qvalue"):
        return np.asarray(array)[index].astype(float)
    codes = np.asarray(array.qvalue)[index].view(np.uint8)
    decoded = np.append(_E4M3, np.nan)[codes & 127] * np.where(codes & 128, -1, 1)
    scale = np.asarray(array.scale)[index].astype(float).repeat(block_rows, -2).repeat(128, -1)
    return decoded * scale[..., : codes.shape[-2], : codes.shape[-1]]


def _sigmoid(v):
    return 0.5 + 0.5 * np.tanh(v / 2)


def activate(activation, gate, up):
    """Reads only the class name and the fields of one of the package's activations."""
    match type(activation).__name__:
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


def _to_bf16(matrix, arithmetic):
    return matrix.rounded(round_to_bf16)


class Roundings(NamedTuple):
    """What a format does to float weights, to tokens and intermediates, and to a slot's result."""

    weights: Callable = _kept
    rows: Callable = _kept
    slots: Callable = _kept


FLOAT = Roundings()
FP8 = Roundings(functools.partial(fake_quantize, block=(128, 128)), fake_quantize, _to_bf16)


def roundings_of(experts, compute_dtype):
    return FP8 if hasattr(experts.gate, "qvalue") or compute_dtype is not None else FLOAT


class _Pass:
    """One expert on its rows. Derivatives take every rounding as the identity."""

    def __init__(self, layer, experts, e, tokens):
        self.experts, self.e, self.arithmetic = experts, e, layer.arithmetic
        self.activation = functools.partial(activate, layer.activation)
        self.roundings = roundings = roundings_of(experts, layer.compute_dtype)
        self.matrices = {name: self._matrix(name) for name in ("gate", "up", "down")}
        self.rows = roundings.rows(tokens, self.arithmetic)
        self.gate, self.up = self._project(self.rows, "gate"), self._project(self.rows, "up")
        inner = self._of_gate_and_up(self.activation, abs(self.gate.value * self.up.value))
        self.inner = roundings.rows(inner, self.arithmetic)
        self.result = roundings.slots(self._project(self.inner, "down"), self.arithmetic)

    def pull_back(self, dresult):
        """The gradient of the rows, and of each of the expert's fields by name."""
        times = functools.partial(product, arithmetic=self.arithmetic)
        dinner = times(dresult, self.matrices["down"])
        size = (1 + abs(self.gate.value)) * (1 + abs(self.up.value))
        dgate = dinner * self._of_gate_and_up(_slope(self.activation, 1, 0), size)
        dup = dinner * self._of_gate_and_up(_slope(self.activation, 0, 1), size)
        fields, ones = {}, Bounded.exactly(np.ones(len(dresult.value)))
        sides = {"gate": (dgate, self.rows), "up": (dup, self.rows), "down": (dresult, self.inner)}
        for name, (doutput, inputs) in sides.items():
            fields |= {name: times(doutput.T, inputs), f"{name}_bias": times(ones, doutput)}
        return times(dgate, self.matrices["gate"]) + times(dup, self.matrices["up"]), fields

    def _matrix(self, name):
        stored = getattr(self.experts, name)
        matrix = Bounded.exactly(values(stored, index=self.e))
        is_float = not hasattr(stored, "qvalue")
        return self.roundings.weights(matrix, self.arithmetic) if is_float else matrix

    def _project(self, rows, name):
        result = product(rows, self.matrices[name].T, self.arithmetic)
        if (bias := getattr(self.experts, f"{name}_bias")) is None:
            return result
        total = result + Bounded.exactly(values(bias, index=self.e))
        return total.widened(self.arithmetic.elementwise)

    def _of_gate_and_up(self, function, size):
        """`size` is that of the terms that may cancel inside the function, as 1 + tanh does."""
        result = apply(function, self.gate, self.up)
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
    arithmetic: Arithmetic = dataclasses.field(default_factory=Arithmetic)

    @np.errstate(invalid="ignore", over="ignore")
    def result(self, sum_error=0.0):
        """`sum_error` is what adding up the ranks' partial results may cost each term."""
        y = Bounded.zeros(self.x.shape)
        for tokens, _, weights, one in self._passes():
            y.add_at(tokens, (weights * one.result).widened(sum_error))
        return y

    def gradients(self, dy):
        """Of x, the routing weights, and the float fields of the routed and the shared experts."""
        dx, dweights = Bounded.zeros(self.x.shape), Bounded.zeros(self.weights.shape)
        dexperts, dshared = _zero_fields(self.experts), _zero_fields(self.shared)
        ones = Bounded.exactly(np.ones(self.x.shape[1]))
        for tokens, slots, weights, one in self._passes():
            drows, fields = one.pull_back(weights * dy[tokens])
            dx.add_at(tokens, drows)
            for name, total in (dshared if slots is None else dexperts).items():
                total.add_at(one.e, fields[name])
            if slots is not None:
                terms = one.result * dy[tokens]
                dweights.add_at((tokens, slots), product(terms, ones, self.arithmetic))
        return dx, dweights, dexperts, dshared

    def _passes(self):
        """Each expert's tokens, slots, weights and pass. Shared experts have no slots."""
        x = Bounded.exactly(values(self.x, block_rows=1))
        weights = Bounded.exactly(values(self.weights)).widened(self.arithmetic.elementwise)
        for e in range(self.experts.gate.shape[0]):
            tokens, slots = np.nonzero(np.asarray(self.ids) == e)
            if len(tokens):
                one = _Pass(self, self.experts, e, x[tokens])
                yield tokens, slots, weights[tokens, slots, None], one
        whole = Bounded.exactly(1).widened(self.arithmetic.elementwise)
        for e in range(0 if self.shared is None else self.shared.gate.shape[0]):
            yield np.arange(len(x.value)), None, whole, _Pass(self, self.shared, e, x)


def _zero_fields(experts):
    fields = {} if experts is None else vars(experts)
    floats = {name: f for name, f in fields.items() if f is not None and not hasattr(f, "qvalue")}
    return {name: Bounded.zeros(field.shape) for name, field in floats.items()}


def moe(*args, **options):
    """FP8's steps for quantised experts, and the exact layer for float ones."""
    return Layer(*args, **options).result().value
