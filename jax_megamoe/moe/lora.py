"""`LoRA`: low-rank adapters on the routed experts."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from jax_megamoe.moe.experts import MATRICES, Experts, is_stacked, matrices_of
from jax_megamoe.runtime.arguments import float_array

_RANK_MULTIPLE = 8  # The Hopper kernel moves rows 16 bytes at a time.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoRA:
    """Adds `scale * (rows @ a.T) @ b.T` to projections of the routed experts, unmerged. A pytree.

    Attributes:
        gate: `None` or the pair `(a, b)`, of shapes `[E, r, in]` and `[E, out, r]` whatever the
            experts' layout. Both may lead with the experts' axis of layers.
        up: As `gate`.
        down: As `gate`.
        scale: A Python number, usually `alpha / r`.

    Example:
        >>> lora = LoRA(up=(jnp.ones((8, 4, 512)), jnp.zeros((8, 256, 4))), scale=2)
        >>> len(jax.tree.leaves(lora))
        2
    """

    gate: Any = None
    up: Any = None
    down: Any = None
    scale: float = dataclasses.field(default=1.0, kw_only=True, metadata={"static": True})

    def __post_init__(self) -> None:
        if not isinstance(self.scale, numbers.Real) or not math.isfinite(self.scale):
            raise TypeError(f"LoRA's scale must be a finite Python number, got {self.scale!r}")
        object.__setattr__(self, "scale", float(self.scale))


def checked_lora(lora: Any, experts: Experts) -> LoRA | None:
    """`None` if it adapts nothing."""
    if lora is None:
        return None
    if not isinstance(lora, LoRA):
        raise TypeError(f"lora must be LoRA(gate, up, down), got {type(lora).__name__}")
    pairs = {name: pair for name in MATRICES if (pair := getattr(lora, name)) is not None}
    checked = {name: _checked_pair(name, pair, experts) for name, pair in pairs.items()}
    return LoRA(**checked, scale=lora.scale) if checked else None


def _checked_pair(name: str, pair: Any, experts: Experts) -> tuple[jax.Array, jax.Array]:
    if name not in matrices_of(experts):
        raise ValueError(f"lora.{name} is given, but the experts have no {name}")
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"lora.{name} must be a pair (a, b), got {type(pair).__name__}")
    a, b = (float_array(f"lora.{name}[{i}]", factor) for i, factor in enumerate(pair))
    inputs, outputs = (experts.hidden, experts.intermediate)[:: -1 if name == "down" else 1]
    leading = (
        experts.up.shape[:-2] if is_stacked(experts) and a.ndim == 4 else (experts.num_experts,)
    )
    rank = a.shape[-2] if a.ndim > 1 else 0
    if rank == 0 or (a.shape, b.shape) != ((*leading, rank, inputs), (*leading, outputs, rank)):
        front = ", ".join(map(str, leading))
        raise ValueError(
            f"lora.{name} must be ([{front}, r, {inputs}], [{front}, {outputs}, r]) to go with the "
            f"experts, got {a.shape} and {b.shape}"
        )
    return a, b


def of_layer(lora: LoRA, layer: jax.Array) -> LoRA:
    """One layer's adapters, their ranks padded with zeros to what the kernels take."""

    def padded(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
        a, b = (a[layer], b[layer]) if a.ndim == 4 else (a, b)
        none, more = (0, 0), (0, -a.shape[1] % _RANK_MULTIPLE)
        return jnp.pad(a, (none, more, none)), jnp.pad(b, (none, none, more))

    pairs = {name: padded(*pair) for name in MATRICES if (pair := getattr(lora, name))}
    return LoRA(**pairs, scale=lora.scale)
