"""The routed experts, of which each token takes those that the router chose, and their adapters."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn.initializers import zeros

from jax_megamoe.layers.base import frozen, is_number, lecun_normal, optional
from jax_megamoe.layers.mesh import as_entry, own_block
from jax_megamoe.layers.moe.experts import AnyExperts, experts_of, sides
from jax_megamoe.layers.moe.part import Rank
from jax_megamoe.layers.moe.projections import Projections
from jax_megamoe.layers.moe.router import Routing
from jax_megamoe.layers.state import Weight
from jax_megamoe.moe.exchange import checked_exchange
from jax_megamoe.moe.experts import MATRICES, is_stacked
from jax_megamoe.moe.lora import LoRA
from jax_megamoe.moe.operands import ExchangeName
from jax_megamoe.runtime.arguments import at_layer
from jax_megamoe.runtime.axes import Axes
from jax_megamoe.runtime.repeatable import ordered_sum, rounded, scaled


@frozen
class RoutedExperts(AnyExperts, Projections):
    use_bias: bool = False
    weigh_inputs: bool = False  # A weight multiplies its expert's input, not its result.
    lora_rank: int = optional(0, on=1)  # Of the adapters; 0 for none.
    lora_alpha: float | None = None  # Scales their update by `alpha / rank`. None is the rank.
    lora_matrices: tuple[str, ...] | None = optional(None, on=MATRICES)  # To adapt. None is all.
    exchange: ExchangeName = None  # How tokens reach their experts' ranks, as in `mega_moe`.

    @property
    def adapted(self) -> tuple[str, ...]:
        """The names of the matrices that have adapters."""
        chosen = (self.lora_matrices or self.matrices) if self.lora_rank else ()
        return tuple(name for name in self.matrices if name in chosen)

    @property
    def lora_scale(self) -> float:
        return 1.0 if self.lora_alpha is None else self.lora_alpha / self.lora_rank

    def check(self) -> None:
        super().check()
        checked_exchange(self.exchange, self.axes)
        self.check_split("num_experts", "axis_name")
        self.check_widths("", "intermediate", "latent" if self.latent else "hidden")
        self.check_sizes("lora_rank")
        beside = f"beside a lora_rank, which is {self.lora_rank}"
        if self.lora_alpha is not None:
            acts = self.lora_rank and is_number(self.lora_alpha, above=0)
            self.require(acts, "lora_alpha", f"None, or above 0 {beside}")
        if (chosen := self.lora_matrices) is not None:
            fits = isinstance(chosen, tuple) and chosen and set(chosen) == set(self.adapted)
            self.require(fits, "lora_matrices", f"None, or a tuple from {self.matrices} {beside}")

    def on_one_rank(self) -> Self:
        return replace(super().on_one_rank(), exchange=None)

    def routed_weights(self) -> list[Weight]:
        shape = self.num_experts, self.intermediate, self.routed_features
        return self.expert_weights("", shape, self.use_bias)

    def adapter_weights(self) -> list[Weight]:
        """`a` and `b` of each adapted matrix, in float32, where small updates are not lost."""
        count, rank = self.num_experts, self.lora_rank
        factor = partial(Weight, dtype=jnp.float32, transposed=True, adapter=True)
        weights = []
        for name in self.adapted:
            outputs, inputs = sides(name, self.intermediate, self.routed_features)
            by_out, by_in = sides(name, as_entry(self.splits["tensor_axis"]), None)
            a, b = adapter_keys(name)
            weights += [
                factor(
                    a, (count, rank, inputs), init=lecun_normal, split=(self.split, None, by_in)
                ),
                factor(b, (count, outputs, rank), init=zeros, split=(self.split, by_out)),
            ]
        return weights

    def lora_of(self, arrays: Mapping[str, Array]) -> LoRA | None:
        pairs = {name: tuple(arrays[key] for key in adapter_keys(name)) for name in self.adapted}
        return LoRA(**pairs, scale=self.lora_scale) if pairs else None

    def run_routed(self, rank: Rank, x: Array, routing: Routing, *shared: Any) -> Array:
        """`shared` is the shared experts and their weights, if they run in the same call."""
        ids, weights, _ = routing
        if not self.weigh_inputs:
            return self._run(rank, x, ids, weights, *shared)
        # Each slot becomes a token of its own.
        slots = scaled(x[..., None, :], weights[..., None]).astype(x.dtype)
        y = self._run(rank, slots, ids[..., None], jnp.ones_like(weights[..., None]))
        return rounded(ordered_sum(y, -2)[..., 0, :].astype(y.dtype))

    def _run(
        self, rank: Rank, x: Array, ids: Array, weights: Array, shared: Any = None, by: Any = None
    ) -> Array:
        experts = self.ready(experts_of(rank.arrays), x, rank.layer)
        if shared is not None and is_stacked(shared) and not is_stacked(experts):
            shared = at_layer(shared, rank.layer)
        own = partial(_own_rows, rank.unsplit)
        y = self.run_experts(
            rank,
            experts,
            (own(x), own(ids, -1), own(weights)),  # -1, so that the padding is skipped
            self.num_experts,
            shared=shared,
            shared_weights=jax.tree.map(own, by),
            activation=self.activation,
            lora=self.lora_of(rank.arrays),
            axis_name=self.split,
            workspace=self.workspace,
            exchange=self.exchange,
            placement=rank.arrays.get("placement"),
        )
        if not rank.unsplit:
            return y
        y = lax.all_gather(y, rank.unsplit, tiled=True, to="invarying")
        return y[: x.size // x.shape[-1]].reshape(x.shape)


def adapter_keys(matrix: str) -> tuple[str, str]:
    """Those of a matrix's `a` and `b` in the state."""
    return f"{matrix}_lora_a", f"{matrix}_lora_b"


def _own_rows(axes: Axes, array: Array, fill: int = 0) -> Array:
    """This rank's share of tokens that all ranks along `axes` hold, padded to an even split."""
    if not axes:
        return array
    rows = array.reshape(-1, array.shape[-1])
    padding = -len(rows) % lax.axis_size(axes)
    return own_block(jnp.pad(rows, ((0, padding), (0, 0)), constant_values=fill), [axes])
