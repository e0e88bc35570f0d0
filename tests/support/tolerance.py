"""What each implementation may differ from the oracle by. docs/reference/accuracy.md says why."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from support.bounded import Arithmetic

# Relative L2 errors of (the median token, the worst token), since a figure for the whole tensor
# hides one wrong token.
UNQUANTISED_GRANITE = (0.06, 0.09)
UNQUANTISED_RANDOM = (0.09, 0.15)

# The median of a handful of tokens is one token's figure, which only the worst case bounds.
_ENOUGH_TOKENS = 8
_GRADIENT_BIAS = 5e-4


class Tolerance(NamedTuple):
    """Before the result is rounded to its dtype.

    Attributes:
        arithmetic: From which the oracle derives a bound for each element.
        median: The relative L2 error of the median token.
        bias: How far from 1 the median token's least-squares slope against the oracle is.
    """

    arithmetic: Arithmetic
    median: float
    bias: float


_FLOAT32 = Arithmetic(accumulator=2**-20, elementwise=2**-21)
# XLA:GPU's quotients may be two units in the last place off, and its functions a few more.
_GPU = Arithmetic(accumulator=2**-18, elementwise=2**-19, division=2**-21)

# The last two are not measured: they are the CPU's figures, with headroom.
FP8 = {
    "reference": Tolerance(_FLOAT32, median=2e-4, bias=1e-5),
    "cpu": Tolerance(_FLOAT32, median=2e-4, bias=1e-5),
    "xla": Tolerance(_FLOAT32, median=2e-4, bias=1e-5),
    "interpret": Tolerance(_FLOAT32._replace(accumulator=2**-11), median=5e-3, bias=5e-4),
    "cuda": Tolerance(_GPU._replace(accumulator=2**-9), median=1e-2, bias=2e-3),
    "reference on a GPU": Tolerance(_GPU, median=1e-2, bias=2e-3),
}


_DECODING, _DECODING_GPU = (each._replace(rounds_weights=True) for each in (_FLOAT32, _GPU))
_HOPPER, _HOPPER_GPU = (each._replace(scales_sums=True) for each in (_DECODING, _DECODING_GPU))

# With other rows Hopper accumulates in float32. The figures are for 16-bit ones.
_OTHERS = {
    "reference": Tolerance(_FLOAT32, median=2e-4, bias=1e-5),
    "cpu": Tolerance(_FLOAT32, median=2e-4, bias=1e-5),
    "xla": Tolerance(_DECODING, median=1e-3, bias=2e-5),
    "interpret": Tolerance(_HOPPER, median=1e-3, bias=2e-5),
    "cuda": Tolerance(_HOPPER_GPU, median=2e-3, bias=1e-4),
    "reference on a GPU": Tolerance(_DECODING_GPU, median=2e-3, bias=1e-4),
}

UNROUNDED = {"float32": 1e-5, "bfloat16": 0.01, "float16": 0.01, "int8": 0.05}
"""The worst token against float64 on the dequantised weights, with no rounding of rows."""


def of(implementation, rows):
    if rows == "float8_e4m3fn":
        return FP8[implementation]
    allowed = _OTHERS[implementation]
    if rows == "float16" and implementation in ("xla", "reference on a GPU"):
        # Only Hopper's kernels decode weights into float16.
        return allowed._replace(arithmetic=allowed.arithmetic._replace(rounds_weights=False))
    return allowed._replace(median=2e-6, bias=1e-6) if rows == "float32" else allowed


def reference_on(platform):
    """The key in `FP8` of the reference."""
    return "reference on a GPU" if platform == "cuda" else "reference"


def worst_token(intermediate, rows="float8_e4m3fn"):
    """Any implementation may round a large intermediate that lies between two codes either way."""
    if rows == "float8_e4m3fn":
        return 0.08 if intermediate < 256 else 0.05
    return {"float32": 1e-5, "bfloat16": 6e-3, "float16": 1e-3, "int8": 0.015}[rows]


def unit_roundoff(dtype):
    return float(ml_dtypes.finfo(dtype).eps) / 2


def token_errors(actual, expected):
    """A token that should be zero has error 0 if it is, and infinity if not."""
    actual, expected = np.asarray(actual).astype(float), np.asarray(expected).astype(float)
    assert actual.shape == expected.shape
    distance = np.linalg.norm(actual - expected, axis=-1).ravel()
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(distance == 0, 0, distance / np.linalg.norm(expected, axis=-1).ravel())


def assert_tokens_close(actual, expected, tolerance):
    errors = token_errors(actual, expected)
    median, worst = tolerance
    assert errors.max() <= worst, f"token {errors.argmax()} is off by {errors.max():.2%}"
    if len(errors) >= _ENOUGH_TOKENS:
        assert np.median(errors) <= median, f"the median token is off by {np.median(errors):.2%}"


def bias_of(actual, expected):
    """The median over tokens of the least-squares slope, less 1. Rounding to nearest has none."""
    actual, expected = np.asarray(actual).astype(float), np.asarray(expected).astype(float)
    used = expected.any(axis=-1)
    return np.median((actual * expected).sum(-1)[used] / (expected**2).sum(-1)[used]) - 1


def assert_unbiased(actual, expected, bias, noise):
    """`noise` is the relative error of an element's roundings, which averages out."""
    if (tokens := expected.any(axis=-1).sum()) >= _ENOUGH_TOKENS:
        found = bias_of(actual, expected)
        allowed = bias + 10 * noise / np.sqrt(tokens * expected.shape[-1])
        assert abs(found) <= allowed, f"the result is biased by {found:+.3%}, over {allowed:.3%}"


def assert_elements_within(actual, expected):
    """`expected` is `Bounded`. One rounding to the dtype of `actual` is allowed on top."""
    actual, limits = np.asarray(actual), ml_dtypes.finfo(actual.dtype)
    assert actual.shape == expected.value.shape
    underflow = max(float(limits.smallest_subnormal), float(np.finfo(np.float32).tiny))
    bound = expected.widened(unit_roundoff(actual.dtype)).slack + underflow
    excess = np.nan_to_num(abs(actual.astype(float) - expected.value) / bound, nan=np.inf)
    assert excess.max(initial=0) <= 1, (
        f"{np.mean(excess > 1):.2%} of elements are out of bounds; "
        f"{tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))} "
        f"by {excess.max():.3g} times"
    )


def assert_gradient_within(actual, expected):
    """Also as a whole: the elements' errors must average out, as a wrong factor does not."""
    assert_elements_within(actual, expected)
    if size := (expected.value**2).sum():
        slack = expected.widened(unit_roundoff(actual.dtype)).slack
        allowed = _GRADIENT_BIAS + np.linalg.norm(slack * expected.value) / size / 2
        found = (np.asarray(actual).astype(float) * expected.value).sum() / size - 1
        assert abs(found) <= allowed, f"the gradient is biased by {found:+.3%}, over {allowed:.3%}"


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))
