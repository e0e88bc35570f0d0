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
_EVEN = 1.01  # A busiest rank this near the mean is light enough: counts are noisier than that.
_FINEST = 2**14  # A swap must take at least this part off the busiest rank.


def place_experts(counts: ArrayLike, ranks: int, *, spare: int = 0) -> np.ndarray:
    """Plans which experts each rank holds, so that the busiest rank is as light as possible.

    The result names the expert in each place, and rank r holds the r-th run of `E / ranks + spare`
    places. Every expert has a place. Spare places hold copies, which share an expert's tokens
    evenly. The same counts give the same plan in every process. Call it outside `jit`.

    This is a search, which stops when the busiest rank is within 1% of the mean or its trials run
    out. It does not know which ranks share a host.

    Args:
        counts: `[E]`, how often each expert was chosen on all ranks, as from `expert_counts`. They
            may be floats, such as a running mean. `[layers, E]` gives a plan for each layer.
        ranks: how many ranks share the experts. It must divide E.
        spare: further places on each rank. Each costs a rank the memory of one expert.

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
    # Later traffic differs from the counts, for light experts nearly as much as for heavy ones. So
    # copies go to many experts, by the root of their loads, unless the busiest then need more.
    for claims in (np.sqrt(loads).astype(np.int64), loads):
        if _is_even(best := _packed(loads, _copies(claims, ranks, spare), ranks)):
            break
    trials = _EFFORT // best.held.size
    while not _is_even(best):
        for copies in itertools.islice(_other_copies(loads, best), trials):
            trials -= 1
            other = _packed(loads, copies, ranks)
            if sorted(other.totals, reverse=True) < sorted(best.totals, reverse=True):
                best = other
                break
        else:
            break
    return np.sort(best.held).ravel()


def _is_even(packing: _Packing) -> bool:
    return packing.totals.max() <= _EVEN * (packing.totals.sum() // len(packing.totals))


def _copies(claims: np.ndarray, ranks: int, spare: int) -> np.ndarray:
    """How many places each expert gets. One that is on every rank already waits for the others."""
    copies = np.ones_like(claims)
    for _ in range(ranks * spare):
        rounds = copies // ranks
        copies[np.argmax(np.where(rounds == rounds.min(), claims // copies, -1))] += 1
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
    """The heaviest first, an expert's copies go to the lightest ranks that have room."""
    shares = loads // copies
    held = np.empty((ranks, copies.sum() // ranks), np.int64)
    with_room = [(0, 0, rank) for rank in range(ranks)]
    for expert in np.argsort(-shares, kind="stable"):
        left = copies[expert]
        while left:
            lightest = [heapq.heappop(with_room) for _ in range(min(left, len(with_room)))]
            left -= len(lightest)
            for total, filled, rank in lightest:
                held[rank, filled] = expert
                if filled + 1 < held.shape[1]:
                    heapq.heappush(with_room, (total + int(shares[expert]), filled + 1, rank))
    packing = _evened(shares, held, keep_copies_apart=True)
    return packing if _is_even(packing) else _evened(shares, held, keep_copies_apart=False)


def _evened(shares: np.ndarray, held: np.ndarray, keep_copies_apart: bool) -> _Packing:
    """Swaps an expert of the busiest rank for another rank's, while that leaves both lighter."""
    while True:
        placed = shares[held]
        totals = placed.sum(axis=1)
        busiest = totals.argmax()
        moved = placed[busiest, :, None, None] - placed  # by its place, their rank and their place
        gains = np.minimum(moved, (totals[busiest] - totals)[:, None] - moved)
        if keep_copies_apart:
            same = held[busiest, :, None, None] == held
            gains[same.any(axis=0) | same.any(axis=2, keepdims=True)] = 0
        own, rank, theirs = np.unravel_index(gains.argmax(), gains.shape)
        if gains[own, rank, theirs] <= totals[busiest] // _FINEST:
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
