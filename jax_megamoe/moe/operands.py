"""A checked call of the layer, in the one form that everything below `mega_moe` takes."""

import dataclasses
from typing import Any, NamedTuple

import jax

from jax_megamoe.moe.activations import Activation
from jax_megamoe.moe.experts import Experts
from jax_megamoe.moe.formats import Format
from jax_megamoe.quant import QArray
from jax_megamoe.runtime.axes import Axes
from jax_megamoe.runtime.tuning import Tuning
from jax_megamoe.runtime.workspace import PeerWorkspace


class Tokens(NamedTuple):
    """Everything that has one row for each token."""

    x: jax.Array | QArray  # [T, H]
    ids: jax.Array  # int32 [T, K]
    weights: jax.Array  # float32 [T, K]
    use_shared: jax.Array | None = None  # bool [T]; `None` is every token


class Operands(NamedTuple):
    """Each quantised matrix has scales of its own, and biases are float32."""

    tokens: Tokens
    experts: Experts
    shared: Experts | None
    layer: jax.Array  # int32 [], within the stack


@dataclasses.dataclass(frozen=True)
class Options:
    """The static part of a call.

    Attributes:
        format: Of the routed and the shared experts alike.
        axes: The axes over which the experts are sharded.
        token_axes: Those of `axes` over which the tokens are sharded too.
    """

    format: Format
    activation: Activation
    out_dtype: Any
    implementation: str | None
    tuning: Tuning
    axes: Axes = ()
    token_axes: Axes = ()
    workspace: PeerWorkspace | None = None
