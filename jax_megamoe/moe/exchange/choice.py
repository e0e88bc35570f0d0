"""Chooses a call's hops, and the size of their buffers, from static sizes alone."""

import math
from fractions import Fraction
from typing import Any

from jax_megamoe.moe.exchange.all_gather import AllGather
from jax_megamoe.moe.exchange.all_to_all import AllToAll
from jax_megamoe.moe.exchange.route import Exchange, Hop
from jax_megamoe.moe.operands import ExchangeName, Operands, Options
from jax_megamoe.runtime import account
from jax_megamoe.runtime.axes import Axes, are_mesh_axes, count_ranks

_NAMES = ("all_gather", "all_to_all", None)
_FEW_RANKS = 8  # They fit in one host, where XLA's all-gather is the faster collective.
_CLEARLY_FEWER = 0.6  # Of the all-gather's bytes. Uneven routing costs an all-to-all more rounds.


def checked_exchange(exchange: Any, axes: Axes) -> ExchangeName:
    is_tuple = isinstance(exchange, tuple | list)
    for name in exchange if is_tuple else [exchange]:
        if not isinstance(name, str | None) or name not in _NAMES:
            raise ValueError(
                'exchange must be "all_gather", "all_to_all", None, or a tuple with one of these '
                f"for each axis of axis_name; got {exchange!r}"
            )
    if is_tuple and len(exchange) != len(axes):
        raise ValueError(
            f"exchange={exchange!r} must have one entry for each axis of axis_name={axes}, the "
            "outermost first"
        )
    return tuple(exchange) if is_tuple else exchange


def only_gathers(options: Options) -> bool:
    """Whether every token reaches every rank, however many tokens there are."""
    return all(name == "all_gather" for _, name in _named_hops(options))


def choose_exchange(operands: Operands, options: Options) -> Exchange:
    num_tokens, top_k = operands.tokens.ids.shape
    all_ranks, settled, rows = count_ranks(options.axes), options.replicated_axes, num_tokens
    hops: list[Hop] = []
    sources = num_tokens  # The tokens from among which this rank's rows have come.
    for axes, name in _named_hops(options):
        ranks, num_experts = count_ranks(axes), all_ranks * operands.experts.num_experts
        chance = _chance_of_need(top_k, num_experts, count_ranks(settled + axes))
        room = min(rows, _room(sources, chance, num_queues=all_ranks * ranks))
        is_to_all = (name or _by_bytes(room, rows)) == "all_to_all"
        hops.append(AllToAll(axes, room, settled) if is_to_all else AllGather(axes, rows))
        rows, sources, settled = ranks * hops[-1].rows, ranks * sources, settled + axes

    peers = options.workspace.axes if options.workspace else options.axes
    inner = tuple(hop for hop in hops if hop.axes[0] in peers)
    outer = tuple(hops[: len(hops) - len(inner)])
    own_slots = Fraction(num_tokens * top_k, count_ranks(options.replicated_axes) * options.spread)
    held = operands.experts.num_experts
    merges_slots = held < top_k and any(isinstance(hop, AllToAll) for hop in hops)
    return Exchange(outer, inner, (rows, held if merges_slots else top_k), own_slots, merges_slots)


def _named_hops(options: Options) -> list[tuple[Axes, str | None]]:
    """Each hop's axes, and its name unless the bytes decide. Replicated tokens need no hop."""
    joins_all = options.workspace is not None and options.workspace.axes == options.axes
    is_one_host = joins_all or count_ranks(options.token_axes) <= _FEW_RANKS
    hops = []
    for axes, name in _as_asked(options):
        if moving := tuple(axis for axis in axes if axis in options.token_axes):
            hops.append((moving, name or ("all_gather" if is_one_host else None)))
    return hops


def _as_asked(options: Options) -> list[tuple[Axes, str | None]]:
    axes, exchange = options.axes, options.exchange
    if not are_mesh_axes(axes):  # Along an axis of `vmap` there is no wire to spare.
        return [(axes, "all_gather")]
    if isinstance(exchange, tuple):
        return [((axis,), name) for axis, name in zip(axes, exchange, strict=True)]
    cut = len(axes) - len(options.workspace.axes) if options.workspace else 0
    return [(axes[:cut], exchange), (axes[cut:], exchange)]


def _by_bytes(room: int, rows: int) -> str:
    if room <= _CLEARLY_FEWER * rows:
        account.note("declined", f'"all_gather": it moves {rows / room:.3g} times the bytes')
        return "all_to_all"
    account.note("declined", f'"all_to_all": a round moves {room / rows:.0%} as many bytes')
    return "all_gather"


def _chance_of_need(top_k: int, num_experts: int, parts: int) -> float:
    """That a token, whose experts are drawn evenly, needs one of that many equal parts of them."""
    elsewhere = num_experts - num_experts // parts
    draws = range(min(top_k, num_experts))
    return 1 - math.prod(max(elsewhere - i, 0) / (num_experts - i) for i in draws)


def _room(tokens: int, chance: float, num_queues: int) -> int:
    """For a queue that each token joins by that chance: a quarter more than its mean, at least.

    By Bernstein's inequality, even routing overflows any queue in under one call of a hundred.
    """
    mean, rarity = tokens * chance, math.log(100 * num_queues)
    spare = rarity / 3 + math.sqrt(rarity**2 / 9 + 2 * rarity * mean * (1 - chance))
    return math.ceil(mean + max(spare, mean / 4))
