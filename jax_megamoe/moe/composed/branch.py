"""What the two passes share: one set of experts, routed or shared, with its routing."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_megamoe.moe.composed.chunks import Chunks, chunks_of
from jax_megamoe.moe.composed.projection import Projection, Rows, Weights
from jax_megamoe.moe.experts import Experts, is_stacked, matrices_of
from jax_megamoe.moe.lora import LoRA
from jax_megamoe.moe.operands import Operands, Options, Tokens, routed_to_all
from jax_megamoe.moe.slots import Slots
from jax_megamoe.moe.turns import Sums
from jax_megamoe.ragged.operands import Gathered, Provider
from jax_megamoe.runtime.rows import as_rows


@dataclasses.dataclass(frozen=True)
class Branch:
    """Its tokens are in the arithmetic's rows already. `kept` belongs to the first chunk."""

    tokens: Tokens
    experts: Experts
    lora: LoRA | None
    layer: jax.Array
    chunks: Chunks
    kept: tuple[jax.Array, ...] | None
    dtype: np.dtype
    provider: Provider

    def sum_over_chunks(self, run: Callable[["Branch", Slots], Sums]) -> Sums:
        later = dataclasses.replace(self, kept=None)
        return self.chunks.sum(lambda slots, is_first: run(self if is_first else later, slots))

    def rows_of(self, tokens: Any, slots: Slots) -> Rows:
        """`[T, width]` to `[capacity, width]`."""
        return Rows(*(Gathered(each, slots.token_of_row) for each in Rows.of(tokens, self.dtype)))

    def projections(self, slots: Slots) -> dict[str, Projection]:
        """Gate if there is one, then up, then down."""
        return {
            name: Projection(
                weights_of(self.experts, self.lora, name),
                is_out_in=self.experts.layout == "out_in",
                layer=self.layer if is_stacked(self.experts) else None,
                adapter_scale=self.lora.scale if self.lora else 0,
                slots=slots,
                dtype=self.dtype,
                provider=self.provider,
            )
            for name in matrices_of(self.experts)
        }


def weights_of(experts: Experts, lora: LoRA | None, name: str) -> Weights:
    bias = getattr(experts, f"{name}_bias")
    return Weights(getattr(experts, name), bias, lora and getattr(lora, name))


def branches(operands: Operands, options: Options, is_backward: bool = False) -> list[Branch]:
    """The routed experts, and the shared ones if there are any."""
    tokens = operands.tokens._replace(x=as_rows(operands.tokens.x, options.arithmetic.rows))
    provider = Provider(
        "mega_moe",
        options.implementation,
        options.tuning,
        function=options.ragged_dot,
        may_fall_back=is_backward,
        is_backward=is_backward,
        may_round=True,
    )
    stacks = [(tokens, operands.experts, operands.lora)]
    if (shared := operands.shared) is not None:
        stacks.append((routed_to_all(tokens, shared), shared, None))
    all_kept = operands.kept or [None] * len(stacks)
    each = zip(stacks, chunks_of(operands, options.spread), all_kept, strict=True)
    return [
        Branch(*stack, operands.layer, chunks, kept, options.backward_dtype, provider)
        for stack, chunks, kept in each
    ]
