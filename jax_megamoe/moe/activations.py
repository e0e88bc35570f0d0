"""Activations. Each is a static pytree that maps `(gate, up)`, or `up`, to the intermediate."""

import dataclasses
import math
import numbers
from collections.abc import Callable

import jax
import jax.numpy as jnp


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SwiGLU:
    """`g * sigmoid(alpha * g) * (clip(up, ±limit) + up_offset)`, with `g = min(gate, limit)`.

    The defaults give plain SwiGLU. gpt-oss uses `SwiGLU(7, 1.702, 1)`, DeepSeek-V4 `SwiGLU(10)`.
    """

    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit != math.inf:
            _check_number(self, "limit", positive=True)
        _check_number(self, "alpha")
        _check_number(self, "up_offset")

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        if self.limit is not None:
            gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + self.up_offset)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class GeGLU:
    """`gelu(gate) * up`, with the tanh form of GELU."""

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        return jax.nn.gelu(gate, approximate=True) * up


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SiTU:
    """`cap(gate, gate_beta) * sigmoid(gate) * cap(up, up_beta)`; `cap(v, b) = b * tanh(v / b)`."""

    gate_beta: float = 4.0
    up_beta: float = 25.0

    def __post_init__(self) -> None:
        _check_number(self, "gate_beta", positive=True)
        _check_number(self, "up_beta", positive=True)

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        capped_gate = self.gate_beta * jnp.tanh(gate / self.gate_beta)
        return capped_gate * jax.nn.sigmoid(gate) * (self.up_beta * jnp.tanh(up / self.up_beta))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ReLU2:
    """`relu(up) ** 2`, for experts without a gate."""

    def __call__(self, up: jax.Array) -> jax.Array:
        return jnp.square(jax.nn.relu(up))


Activation = Callable[..., jax.Array]

GATED = (SwiGLU, GeGLU, SiTU)
FUSED = (*GATED, ReLU2)
"""Those that the fused kernels compute. A subclass may compute anything, so it is not one."""


def activation_attributes(activation: Activation) -> dict[str, float | str]:
    """Of one in `FUSED`, for a kernel's call. A limit of `None` is an infinite one."""
    fields = {name: math.inf if v is None else v for name, v in vars(activation).items()}
    return fields | {"activation": type(activation).__name__}


def _check_number(activation: Activation, field: str, positive: bool = False) -> None:
    """Stores the field as a Python float, which never changes the dtype of an array."""
    value, name = getattr(activation, field), f"{type(activation).__name__}'s {field}"
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if not math.isfinite(value) or (positive and value <= 0):
        raise ValueError(f"{name} must be finite{' and above 0' * positive}, got {value}")
    object.__setattr__(activation, field, float(value))
