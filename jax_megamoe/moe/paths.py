"""Lowers the forward pass: by a fused kernel where one takes it, and otherwise composed."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_megamoe.moe.composed.forward import forward
from jax_megamoe.moe.exchange import choose_exchange, traffic
from jax_megamoe.moe.kernel import moe_call
from jax_megamoe.moe.operands import Operands, Options, Tokens, as_computed
from jax_megamoe.moe.turns import Sums, Work
from jax_megamoe.runtime import account, choice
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
    steps = functools.partial(_on_one_rank, platform), functools.partial(_with_peers, platform)
    sums = choose_exchange(masters, options).around(steps[0], work, steps[1])
    traffic.note_sums(work)
    return sums.by_token, sums.kept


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
        return Sums(moe_call(implementation, operands, options).run()["y"])

    sums = choice.first_that_takes(
        attempt, options.implementation, platform, among=NATIVE, path=path
    )
    account.note("path", path)
    return sums
