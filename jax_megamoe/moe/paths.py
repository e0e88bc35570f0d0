"""Lowers the forward pass: by a fused kernel where one takes it, and otherwise composed."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_megamoe.moe.composed.chunks import chunks_of
from jax_megamoe.moe.composed.forward import forward
from jax_megamoe.moe.exchange import choose_exchange, traffic
from jax_megamoe.moe.exchange.all_gather import ids_of_all_ranks
from jax_megamoe.moe.kernel import Keep, moe_call
from jax_megamoe.moe.operands import Kept, Operands, Options, Tokens, as_computed
from jax_megamoe.moe.turns import Sums, Work
from jax_megamoe.runtime import account, choice
from jax_megamoe.runtime.axes import count_ranks
from jax_megamoe.runtime.backends import BACKENDS, NATIVE
from jax_megamoe.runtime.choice import Refused


def check_either_path(implementation: str, operands: Operands, options: Options) -> None:
    """Raises `Refused` if a native implementation can take this call on neither path."""
    workspace = options.workspace if BACKENDS[implementation].is_hopper else None
    if workspace and (reason := workspace.memory.refusal()):
        raise Refused(reason)
    operands = as_computed(operands, options.arithmetic)
    try:
        moe_call(implementation, operands, options)
    except Refused:
        forward(Work(operands, options.on_one_rank()))


def lower(masters: Operands, options: Options, platform: str) -> tuple[Any, Any]:
    choice.require_here(options.implementation, platform)
    work = Work(as_computed(masters, options.arithmetic), options)
    exchange, y, kept = choose_exchange(masters, options), None, None
    if options.gives_y:
        alone, with_peers = (functools.partial(f, platform) for f in (_on_one_rank, _with_peers))
        y, _, kept = exchange.around(alone, work, with_peers)
        traffic.note_sums(work)
    if options.gives_kept and kept is None:
        account.note("path", "composed, for gate and up")
        again = Work(work.operands, dataclasses.replace(options, gives_y=False))
        kept = exchange.around(forward, again).kept
    return y, kept


def _on_one_rank(platform: str, work: Work) -> Sums:
    try:
        return _fused(platform, work)
    except Refused:
        account.note("path", "composed")
        return forward(work)


def _with_peers(platform: str, work: Work) -> Sums:
    options = work.options
    try:
        sums = _in_pieces(functools.partial(_fused, platform), work)
    except Refused as refused:
        if platform != "cpu" and options.implementation in (None, *NATIVE):
            message = f"mega_moe uses XLA's collectives, not its workspace: {refused.reason}"
            choice.warn_once(("workspace", platform), message)
        raise
    traffic.note_peers(work)
    return sums


def _in_pieces(step: Callable[[Work], Sums], work: Work) -> Sums:
    """More tokens may arrive from other hosts than the workspace holds."""
    tokens, workspace = work.operands.tokens, work.options.workspace
    assert workspace is not None
    count = -(-len(tokens.ids) // workspace.capacity["max_tokens"])
    if count == 1:
        return step(work)
    assert not work.options.gives_kept

    def in_pieces(leaf: jax.Array, fill: int = 0) -> jax.Array:
        padding = [(0, -len(leaf) % count)] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, padding, constant_values=fill).reshape(count, -1, *leaf.shape[1:])

    pieces: Tokens = jax.tree.map(in_pieces, tokens)._replace(ids=in_pieces(tokens.ids, -1))
    y = lax.map(lambda piece: step(work.on(piece, None)).by_token, pieces)
    return Sums(lax.collapse(y, 0, 2)[: len(tokens.ids)])


def _fused(platform: str, work: Work) -> Sums:
    operands, options, _ = work
    path = "fused" if options.workspace is None else "fused with its exchange"

    def attempt(implementation: str) -> Any:
        if options.workspace is not None and not BACKENDS[implementation].is_hopper:
            raise Refused("it reaches no peers")
        if options.gives_kept:  # If only that is refused, y must still have this kernel's bits.
            with contextlib.suppress(Refused):
                results = moe_call(implementation, operands, options, keep=_places(work)).run()
                return Sums(results["y"], kept=_kept_among(results))
        return Sums(moe_call(implementation, operands, options).run()["y"])

    sums = choice.first_that_takes(
        attempt, options.implementation, platform, among=NATIVE, path=path
    )
    account.note("path", path)
    return sums


def _places(work: Work) -> list[Keep]:
    """Where the backward pass will look for each slot: in the first chunk of its sorted rows."""
    operands, options, _ = work
    found = chunks_of(operands, options.spread)
    if options.workspace is not None:
        tokens = operands.tokens._replace(ids=ids_of_all_ranks(work))
        gathered = operands._replace(tokens=tokens, shared=None)
        (found[0],) = chunks_of(gathered, count_ranks(options.axes))
    return [
        Keep(slots.row_of_slot, chunks.capacity, slots.num_used)
        for chunks in found
        for slots in [chunks.after(0)]
    ]


def _kept_among(results: dict[str, jax.Array]) -> Kept:
    names = ([prefix + name for name in ("kept.gate", "kept.up")] for prefix in ("", "shared."))
    found = (tuple(results[name] for name in pair if name in results) for pair in names)
    return tuple(filter(None, found))
