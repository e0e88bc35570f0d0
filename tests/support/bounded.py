"""Float64 values that carry, for each element, how far a correct implementation may lie from it."""

import dataclasses
from typing import NamedTuple

import numpy as np

# The errors of many terms add as squares. This many times their root is above their plain sum for
# up to nine terms, and far out in the tail for more.
_TAIL = 3


class Arithmetic(NamedTuple):
    """The relative errors of a machine's operations. The default makes none.

    Attributes:
        accumulator: Of a sum of products, against its size plus the root of their squares.
        elementwise: Of an activation, a product or a short sum.
        division: Of the quotient that is rounded to a code, beyond float32's own rounding.
        rounds_weights: Whether quantised weights are decoded into the dtype of 16-bit rows.
        scales_sums: Whether NVFP4's outer scale is left out of that, which then rounds nothing.
    """

    accumulator: float = 0.0
    elementwise: float = 0.0
    division: float = 0.0
    rounds_weights: bool = False
    scales_sums: bool = False


@dataclasses.dataclass
class Bounded:
    value: np.ndarray
    slack: np.ndarray

    @classmethod
    def exactly(cls, value):
        return cls(np.asarray(value, float), np.zeros(np.shape(value)))

    @classmethod
    def zeros(cls, shape):
        return cls.exactly(np.zeros(shape))

    def __getitem__(self, index):
        return Bounded(self.value[index], self.slack[index])

    def __add__(self, other):
        return Bounded(self.value + other.value, self.slack + other.slack)

    def __mul__(self, other):
        slack = self.slack * (abs(other.value) + other.slack) + abs(self.value) * other.slack
        return Bounded(self.value * other.value, slack)

    @property
    def T(self):
        return Bounded(self.value.T, self.slack.T)

    def add_at(self, index, other):
        np.add.at(self.value, index, other.value)
        np.add.at(self.slack, index, other.slack)

    def widened(self, relative):
        return Bounded(self.value, self.slack + relative * (abs(self.value) + self.slack))

    def rounded(self, rounding):
        """No slack is left, except where it reaches across to the next representable value."""
        value = rounding(self.value)
        above, below = rounding(self.value + self.slack), rounding(self.value - self.slack)
        return Bounded(value, np.maximum(above - value, value - below))


def product(a, b, arithmetic):
    """`a @ b`."""
    result = Bounded.exactly(a.value @ b.value)
    if arithmetic.accumulator:
        result.slack += arithmetic.accumulator * _root_of_squares(a.value, b.value)
    if a.slack.any():
        result.slack += _TAIL * _root_of_squares(a.slack, abs(b.value) + b.slack)
    if b.slack.any():
        result.slack += _TAIL * _root_of_squares(a.value, b.slack)
    return result.widened(arithmetic.accumulator)


def _root_of_squares(a, b):
    return np.sqrt(a**2 @ b**2)


def apply(function, *arguments):
    """An elementwise function. Each argument moves to both ends of its slack in turn."""
    values = [argument.value for argument in arguments]
    result = Bounded.exactly(function(*values))
    for i, argument in enumerate(arguments):
        ends = (values[i] - argument.slack, values[i] + argument.slack)
        moved = [function(*values[:i], end, *values[i + 1 :]) for end in ends]
        result.slack += abs(moved - result.value).max(axis=0)
    return result
