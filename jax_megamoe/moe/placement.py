"""`placement=`: turns the model's ids into places, each of which holds a copy of one expert."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_megamoe.moe.operands import Tokens
from jax_megamoe.moe.slots import Slots
from jax_megamoe.ragged.gather import take
from jax_megamoe.runtime.arguments import INT32_MAX, as_array, int32_array
from jax_megamoe.runtime.axes import Axes, count_ranks, vary_alike, varying_axes


def checked_placement(
    placement: Any, on_each_rank: int, num_experts: int | None, axes: Axes
) -> jax.Array:
    placement = placement if isinstance(placement, jax.Array) else as_array(placement)
    checked, ranks = int32_array("placement", placement), count_ranks(axes)
    if checked.shape != (ranks * on_each_rank,):
        raise ValueError(
            f"placement must name the expert in each of the {ranks * on_each_rank} places, as "
            f"{ranks} ranks hold {on_each_rank} each, got the shape {checked.shape}. Every rank "
            "needs the whole placement, and its own part of the placed experts."
        )
    if differing := [axis for axis in axes if axis in varying_axes(checked)]:
        raise ValueError(f"placement must be the same on every rank, and varies over {differing}")
    if num_experts is not None and not 0 < num_experts <= len(checked):
        raise ValueError(f"num_experts is {num_experts}, but placement has {len(checked)} places")
    if not isinstance(placement, jax.core.Tracer) and getattr(
        placement, "is_fully_addressable", True
    ):
        check_complete(np.asarray(placement), num_experts)
    return checked


def check_complete(placement: np.ndarray, num_experts: int | None) -> None:
    """Raises unless the places hold all the experts and nothing else."""
    count = num_experts or min(int(placement.max()) + 1, len(placement))
    if (strangers := placement[(placement < 0) | (placement >= count)]).size:
        raise ValueError(f"placement names expert {strangers[0]}, which the model does not have")
    if (lacking := np.setdiff1d(np.arange(count), placement)).size:
        raise ValueError(f"placement has no place for experts {lacking.tolist()}")


def with_places(
    tokens: Tokens, placement: jax.Array, num_experts: int | None, axes: Axes
) -> Tokens:
    """An expert's slots go to its copies in turn. Each rank of `axes` starts at another copy.

    A slot whose expert has no place gets a weight of NaN, since it must not be skipped in silence.
    """
    ids, placement = vary_alike((tokens.ids, placement))
    count = num_experts or len(placement)
    places = Slots(placement[:, None], _is_below(placement, count)[:, None], count, len(placement))
    expert = jnp.clip(ids, 0, count - 1)
    copies = jnp.where(_is_below(ids, count), take(places.group_sizes, expert), 0)

    turn = Slots(ids, copies > 0, count, ids.size).place_in_group(expert)
    turn += lax.axis_index(axes) if axes else 0
    row = take(places.group_starts, expert) + turn % jnp.maximum(copies, 1)
    place = jnp.where(
        copies > 0, take(places.token_of_row, jnp.minimum(row, len(placement) - 1)), 0
    )

    is_real = _is_below(ids, num_experts or INT32_MAX)
    weights = tokens.weights * jnp.where(is_real & (copies == 0), jnp.nan, 1).astype(jnp.float32)
    return tokens._replace(ids=jnp.where(is_real, place, -1), weights=weights)


def _is_below(ids: jax.Array, count: int) -> jax.Array:
    return (ids >= 0) & (ids < count)
