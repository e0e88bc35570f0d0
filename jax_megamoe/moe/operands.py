"""A checked call of the layer, in the one form that everything below `mega_moe` takes."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_megamoe.moe.activations import Activation
from jax_megamoe.moe.arithmetic import Arithmetic, converted
from jax_megamoe.moe.experts import Experts
from jax_megamoe.moe.lora import LoRA
from jax_megamoe.quant import QArray
from jax_megamoe.runtime.arguments import FLOATS
from jax_megamoe.runtime.axes import Axes, vary_alike
from jax_megamoe.runtime.tuning import Tuning
from jax_megamoe.runtime.workspace import PeerWorkspace

ExchangeName = str | tuple[str | None, ...] | None
Kept = tuple[tuple[jax.Array, ...], ...]
"""Gate and up of the routed experts' sorted rows, and of the shared ones': `[capacity, I]` each."""


class Tokens(NamedTuple):
    """Everything that has one row for each token."""

    x: jax.Array | QArray  # [T, H]
    ids: jax.Array  # int32 [T, K]
    weights: jax.Array  # float32 [T, K]
    use_shared: jax.Array | None = None  # bool [T]; `None` is every token
    shared_weights: jax.Array | None = None  # float32 [T, shared experts]; `None` is 1


class Operands(NamedTuple):
    """Each quantised matrix has scales of its own, and biases are float32."""

    tokens: Tokens
    experts: Experts
    shared: Experts | None
    layer: jax.Array  # int32 [], within the stack
    lora: LoRA | None = None
    activation_arguments: Any = None  # The `(args, keywords)` of a `jax.tree_util.Partial`
    kept: Kept | None = None  # For the backward pass alone

    def with_each_stack(self, change: Callable[[Experts], Experts]) -> "Operands":
        """Of the routed experts, and of the shared ones if there are any."""
        shared = self.shared and change(self.shared)
        return self._replace(experts=change(self.experts), shared=shared)


@dataclasses.dataclass(frozen=True)
class Options:
    """The static part of a call.

    Attributes:
        arithmetic: Of the routed and the shared experts alike.
        axes: The axes over which the experts are sharded.
        token_axes: Those of `axes` over which the tokens are sharded too.
        tensor_axes: The axes over which the intermediate is split.
        ragged_dot: The caller's own `lax.ragged_dot_general`.
        x_dtype: What the caller's x counts as. Beside 8-bit rows, gradients multiply in it.
        spread: With even routing, one slot in this many falls on this rank's experts.
        exchange: As the caller named it.
        gives_y, gives_kept: Which results the forward pass computes.
    """

    arithmetic: Arithmetic
    activation: Activation
    out_dtype: Any
    implementation: str | None
    tuning: Tuning
    axes: Axes = ()
    token_axes: Axes = ()
    workspace: PeerWorkspace | None = None
    ragged_dot: Callable[..., jax.Array] | None = None
    x_dtype: Any = jnp.bfloat16
    spread: int = 1
    tensor_axes: Axes = ()
    exchange: ExchangeName = None
    gives_y: bool = True
    gives_kept: bool = False

    @property
    def backward_dtype(self) -> np.dtype:
        """What gradients and adapters multiply in, and what gate and up are kept in."""
        return np.dtype(self.arithmetic.rows if self.arithmetic.rows in FLOATS else self.x_dtype)

    @property
    def replicated_axes(self) -> Axes:
        """Those of `axes` along which every rank has the same tokens."""
        return tuple(axis for axis in self.axes if axis not in self.token_axes)

    def on_one_rank(self, spread: int = 1) -> "Options":
        alone = dataclasses.replace(self, axes=(), token_axes=(), tensor_axes=(), workspace=None)
        return dataclasses.replace(alone, exchange=None, spread=spread)


def routed_to_all(tokens: Tokens, shared: Experts) -> Tokens:
    """The routing that sends tokens through each shared expert."""
    shape = (len(tokens.ids), shared.num_experts)
    ids = jnp.broadcast_to(jnp.arange(shared.num_experts, dtype=jnp.int32), shape)
    if tokens.use_shared is not None:
        ids = jnp.where(tokens.use_shared[:, None], ids, -1)
    weights = (
        jnp.ones(shape, jnp.float32) if tokens.shared_weights is None else tokens.shared_weights
    )
    return vary_alike(Tokens(tokens.x, ids, weights))


def as_computed(operands: Operands, arithmetic: Arithmetic) -> Operands:
    """With float masters narrowed to the arithmetic."""
    return operands.with_each_stack(lambda experts: converted(experts, arithmetic))
