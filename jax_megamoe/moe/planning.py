"""`place_experts`: which experts each rank should hold, so that none has much more work.

The problem is NP-hard, so this is a search, on the host. It counts in integers and breaks every tie
by position, so that all processes find the same plan.
"""

import heapq
import itertools
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_HEAVIEST = 2**40  # The load of the busiest expert, in the search's integers.
_LIGHTEST = 2**10  # Added to every load, so that unused experts are spread evenly too.
_EFFORT = 2048  # The places that may be packed anew in a layer, while trying other copies.
_NEAR = 1.005  # A rank this near the mean is not worth other copies: counts are noisier than that.


def place_experts(counts: ArrayLike, ranks: int, *, spare: int = 0) -> np.ndarray:
    """A placement that makes the busiest rank as light as it can: the expert in each place.

    Rank r holds the r-th run of `E / ranks + spare` places. Every expert has a place, and the spare
    ones go to copies, among which an expert's slots are dealt evenly. The same counts give the same
    plan in every process. Call it outside `jit`.

    Args:
        counts: `[E]`, the slots that chose each expert on all ranks, as from `expert_counts`. They
            may be floats, such as a running mean. `[layers, E]` gives a plan for each layer.
        ranks: how many ranks share the experts. It must divide E.
        spare: further places on each rank.

    Returns:
        int32 `[E + ranks * spare]`, after any axis of layers, in NumPy.

    Example:
        >>> place_experts([60, 30, 20, 10], ranks=2)
        array([0, 3, 1, 2], dtype=int32)
        >>> place_experts([90, 10, 10, 10], ranks=2, spare=1)
        array([0, 1, 2, 0, 1, 3], dtype=int32)
    """
    _check_int("ranks", ranks, least=1)
    _check_int("spare", spare, least=0)
    counts = _checked_counts(counts, ranks)
    most = counts.max(axis=-1, keepdims=True)
    loads = (counts / np.where(most, most, 1) * _HEAVIEST).astype(np.int64) + _LIGHTEST
    return np.apply_along_axis(_plan, -1, loads, int(ranks), int(spare)).astype(np.int32)


class _Packing(NamedTuple):
    held: np.ndarray  # `[ranks, places on a rank]`: the expert in each.
    totals: np.ndarray  # `[ranks]`: their loads.


def _plan(loads: np.ndarray, ranks: int, spare: int) -> np.ndarray:
    """Copies the busiest experts and packs them, and then tries other copies while that helps."""
    best = _packed(loads, _copies_of_busiest(loads, ranks, spare), ranks)
    trials = _EFFORT // best.held.size
    while best.totals.max() > _NEAR * (loads.sum() // ranks):
        for copies in itertools.islice(_other_copies(loads, best), trials):
            trials -= 1
            other = _packed(loads, copies, ranks)
            if sorted(other.totals, reverse=True) < sorted(best.totals, reverse=True):
                best = other
                break
        else:
            break
    return np.sort(best.held).ravel()


def _copies_of_busiest(loads: np.ndarray, ranks: int, spare: int) -> np.ndarray:
    """How many places each expert gets. One that is on every rank already waits for the others."""
    copies = np.ones_like(loads)
    for _ in range(ranks * spare):
        rounds = copies // ranks
        copies[np.argmax(np.where(rounds == rounds.min(), loads // copies, -1))] += 1
    return copies


def _other_copies(loads: np.ndarray, packing: _Packing) -> Iterator[np.ndarray]:
    """With one spare place given to another expert, first of the busiest rank; then in any way."""
    copies = np.bincount(packing.held.ravel())
    lightest_first = np.argsort(loads // copies, kind="stable")
    takers = dict.fromkeys([*packing.held[packing.totals.argmax()], *lightest_first])
    for taker, giver in itertools.product(takers, lightest_first[copies[lightest_first] > 1]):
        if taker != giver:
            other = copies.copy()
            other[[taker, giver]] += 1, -1
            yield other
    experts = range(len(loads))
    for copied in itertools.combinations_with_replacement(experts, copies.sum() - len(loads)):
        yield np.bincount([*experts, *copied])


def _packed(loads: np.ndarray, copies: np.ndarray, ranks: int) -> _Packing:
    """The heaviest copy first, each goes to the lightest rank that has room."""
    shares = loads // copies
    heaviest_first = np.argsort(-shares, kind="stable")
    experts = np.repeat(heaviest_first, copies[heaviest_first])
    held = np.empty((ranks, len(experts) // ranks), np.int64)
    with_room = [(0, 0, rank) for rank in range(ranks)]
    for expert in experts:
        total, filled, rank = heapq.heappop(with_room)
        held[rank, filled] = expert
        if filled + 1 < held.shape[1]:
            heapq.heappush(with_room, (total + int(shares[expert]), filled + 1, rank))
    return _evened(shares, held)


def _evened(shares: np.ndarray, held: np.ndarray) -> _Packing:
    """Swaps an expert of the busiest rank for another rank's, while that leaves both lighter."""
    while True:
        placed = shares[held]
        totals = placed.sum(axis=1)
        busiest = totals.argmax()
        moved = placed[busiest, :, None, None] - placed  # by its place, their rank and their place
        gains = np.minimum(moved, (totals[busiest] - totals)[:, None] - moved)
        own, rank, theirs = np.unravel_index(gains.argmax(), gains.shape)
        if gains[own, rank, theirs] <= totals[busiest] >> 14:
            return _Packing(held, totals)
        held[busiest, own], held[rank, theirs] = held[rank, theirs], held[busiest, own]


def _check_int(name: str, value: Any, least: int) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int; got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}; got {value}")


def _checked_counts(counts: Any, ranks: int) -> np.ndarray:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(counts)):
        raise TypeError("counts are traced, but a plan is made on the host: call this outside jit")
    counts = np.asarray(counts)
    if not any(jnp.issubdtype(counts.dtype, kind) for kind in (jnp.integer, jnp.floating)):
        raise TypeError(f"counts must be integers or floats; got {counts.dtype}")
    if counts.ndim not in (1, 2) or not counts.size:
        raise ValueError(f"counts must have shape [E] or [layers, E]; got {counts.shape}")
    if counts.shape[-1] % ranks:
        raise ValueError(f"ranks={ranks} must divide the {counts.shape[-1]} experts of counts")
    counts = counts.astype(np.float64)
    if (bad := counts[~np.isfinite(counts) | (counts < 0)]).size:
        raise ValueError(f"counts must be finite and at least 0; got {bad[0]}")
    return counts
