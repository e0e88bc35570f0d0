"""How far a matrix lies from the right one, in four measures that each see another fault."""

from typing import NamedTuple

import numpy as np


class Distance(NamedTuple):
    """Measured, or the most that is allowed.

    Attributes:
        median_row: The relative L2 error of the median row.
        worst_row: That of the worst row.
        worst_element: An element's error, against its size plus its row's root mean square.
        bias: How far from 1 the median row's least-squares slope is. Rounding to nearest has
            none, and truncating to bfloat16 about 0.3%.
    """

    median_row: float
    worst_row: float
    worst_element: float
    bias: float

    def is_within(self, allowed: "Distance") -> bool:
        return all(found <= most for found, most in zip(self, allowed, strict=True))

    def __str__(self) -> str:
        return (
            f"the median row is off by {self.median_row:.2%}, the worst by {self.worst_row:.2%}, "
            f"the worst element by {self.worst_element:.2%}; the bias is {self.bias:.3%}"
        )


def distance(actual: np.ndarray, expected: np.ndarray) -> Distance:
    """No row of `expected` may be zero."""
    expected = expected.astype(float)
    error = actual.astype(float) - expected
    power = np.mean(expected**2, axis=1)
    rows = np.sqrt(np.mean(error**2, axis=1) / power)
    elements = abs(error) / (abs(expected) + np.sqrt(power)[:, None])
    slopes = np.mean(error * expected, axis=1) / power
    return Distance(np.median(rows), rows.max(), elements.max(), abs(np.median(slopes)))
