"""From a config's name for an activation, and its limit, to the function."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

import jax_megamoe as mm

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
}
_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh", "gelu_accurate")

NAMES = {
    **{name: name for name in ("silu", "gelu", "relu", "relu2")},
    **{"swish": "silu", "gelu_python": "gelu"},
    **dict.fromkeys(_TANH_GELUS, "gelu_tanh"),
}
"""What transformers' names mean."""


@dataclass(frozen=True)
class GLU:
    """`function(gate) * clip(up, ±limit)`. The gate is capped at `limit` too: before, or after."""

    function: str
    limit: float | None = None
    cap_after: bool = False

    def __call__(self, gate: Array, up: Array) -> Array:
        function, limit = _FUNCTIONS[self.function], self.limit
        if limit is None:
            return function(gate) * up
        if self.cap_after:
            return jnp.minimum(function(gate), limit) * jnp.clip(up, -limit, limit)
        return function(jnp.minimum(gate, limit)) * jnp.clip(up, -limit, limit)


@dataclass(frozen=True)
class Ungated:
    """`function(up)`."""

    function: str

    def __call__(self, up: Array) -> Array:
        return _FUNCTIONS[self.function](up)


def gated(function: str, limit: float | None = None, cap_after: bool = False) -> Callable:
    """The kernels' own activation where one is exact, since any other takes a slower path."""
    limit = mm.SwiGLU(limit or None).limit  # publishers write 0 for no limit
    if function == "silu" and (limit is None or not cap_after):
        return mm.SwiGLU(limit)
    if function == "gelu_tanh" and limit is None:
        return mm.GeGLU()
    return GLU(function, limit, cap_after)


def ungated(function: str) -> Callable:
    return mm.ReLU2() if function == "relu2" else Ungated(function)


def offset_swiglu(limit: float | None, alpha: float) -> Callable:
    return mm.SwiGLU(limit or None, alpha, up_offset=1.0)
