"""The jnp machinery of the reference and the backward pass: one expert on one tile of its rows.

Slots are sorted by expert, and loops visit only the experts and rows in use. So time and memory
follow the routed rows, and one expert at a time is dequantised.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_megamoe.moe.experts import MATRICES, Experts, fields_of, is_stacked
from jax_megamoe.moe.formats import rounded
from jax_megamoe.moe.operands import Options, Tokens
from jax_megamoe.quant import QArray, dequantize
from jax_megamoe.runtime.axes import vary_alike, varying_axes

Carry = TypeVar("Carry")

_MIN_TILE_ROWS, _MAX_TILE_ROWS = 4, 512


class Tile(NamedTuple):
    """Rows of one expert. Padding rows point past the end, where reads give 0 and writes drop."""

    slots: jax.Array
    tokens: jax.Array


class SortedSlots:
    """The `T * K` slots of `ids`, grouped by expert."""

    def __init__(self, ids: jax.Array, num_experts: int) -> None:
        self._top_k, self._num_slots = ids.shape[1], ids.size
        self.valid = (ids >= 0) & (ids < num_experts)
        keys = jnp.where(self.valid, ids, num_experts).ravel()
        self._order = jnp.argsort(keys).astype(jnp.int32)
        self._starts = (
            jnp.zeros(num_experts + 1, jnp.int32)
            .at[keys + 1]
            .add(1, mode="drop")
            .cumsum(dtype=jnp.int32)
        )
        in_use = jnp.diff(self._starts) > 0
        self._used, self._num_used = jnp.argsort(~in_use), in_use.sum()
        # Half the mean, so that padding adds about a quarter to the rows.
        rows = min(max(ids.size // (2 * num_experts), _MIN_TILE_ROWS), _MAX_TILE_ROWS)
        self._tile_rows = min(rows, len(ids))

    def for_each_expert(self, body: Callable[[jax.Array, Carry], Carry], carry: Carry) -> Carry:
        return self._loop(self._num_used, lambda i, carry: body(self._used[i], carry), carry)

    def for_each_tile(
        self, expert_idx: jax.Array, body: Callable[[Tile, Carry], Carry], carry: Carry
    ) -> Carry:
        start, end = self._starts[expert_idx], self._starts[expert_idx + 1]

        def step(tile_idx: jax.Array, carry: Carry) -> Carry:
            rows = start + tile_idx * self._tile_rows + jnp.arange(self._tile_rows, dtype=jnp.int32)
            slots = jnp.where(rows < end, self._order.at[rows].get(mode="clip"), self._num_slots)
            return body(Tile(slots, slots // self._top_k), carry)

        return self._loop(-((start - end) // self._tile_rows), step, carry)

    def _loop(self, count: jax.Array, body: Callable[..., Carry], carry: Carry) -> Carry:
        return lax.fori_loop(0, count, body, vary_alike(carry, also=varying_axes(self.valid)))


def take_rows(array: jax.Array, rows: jax.Array) -> jax.Array:
    return array.at[rows].get(mode="fill", fill_value=0)


def routed_to_all(tokens: Tokens, shared: Experts) -> Tokens:
    """The routing that sends tokens through each shared expert with weight 1."""
    shape = (len(tokens.ids), shared.num_experts)
    ids = jnp.broadcast_to(jnp.arange(shared.num_experts, dtype=jnp.int32), shape)
    if tokens.use_shared is not None:
        ids = jnp.where(tokens.use_shared[:, None], ids, -1)
    return vary_alike(Tokens(tokens.x, ids, jnp.ones(shape, jnp.float32)))


def index_of(experts: Experts, layer: jax.Array, expert_idx: jax.Array) -> tuple[jax.Array, ...]:
    return (layer, expert_idx) if is_stacked(experts) else (expert_idx,)


def expert_values(experts: Experts, index: tuple[jax.Array, ...]) -> Experts:
    """One expert's weights in float32, in the layout "out_in"."""
    # XLA:CPU widens a narrow float array to slice it, so those are sliced as integers. Tying the
    # weights to the index keeps either step from being hoisted out of the loop.
    experts, index = lax.optimization_barrier((experts, index))

    def pick(leaf: jax.Array) -> jax.Array:
        bits = f"uint{jax.dtypes.itemsize_bits(leaf.dtype)}"
        return lax.bitcast_convert_type(lax.bitcast_convert_type(leaf, bits)[index], leaf.dtype)

    def values(name: str, field: Any) -> jax.Array:
        field = jax.tree.map(pick, field)
        field = dequantize(field) if isinstance(field, QArray) else field.astype(jnp.float32)
        return field.T if name in MATRICES and experts.layout == "in_out" else field

    fields: dict[str, Any] = {name: values(name, f) for name, f in fields_of(experts).items()}
    return Experts(**fields)


def apply_expert(rows: jax.Array, expert: Experts, options: Options) -> jax.Array:
    """Gate, up, activation and down in float32. Derivatives take the roundings as identities."""
    gate = _project(rows, expert.gate, expert.gate_bias)
    intermediate = options.activation(gate, _project(rows, expert.up, expert.up_bias))
    intermediate = _straight_through(intermediate, options.format.rows)
    result = _project(intermediate, expert.down, expert.down_bias)
    return _straight_through(result, options.format.results)


def _project(rows: jax.Array, matrix: jax.Array, bias: jax.Array | None) -> jax.Array:
    product = jnp.einsum("mk,nk->mn", rows, matrix, precision=lax.Precision.HIGHEST)
    return product if bias is None else product + bias[None]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _straight_through(rows: jax.Array, dtype: np.dtype) -> jax.Array:
    return rounded(rows, dtype)


_straight_through.defjvp(lambda dtype, values, tangents: (rounded(values[0], dtype), tangents[0]))
