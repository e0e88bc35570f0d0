"""`explain`: what will run, and why nothing faster does."""

import textwrap
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh

from jax_megamoe.runtime import account
from jax_megamoe.runtime.arguments import over_arrays

_TOPICS = ("path", "runs on", "variant", "scratch", "exchange", "declined")


def explain(f: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """Says how each of our calls in `f` would run, without compiling or running anything.

    That is its path, implementation and variant, its scratch, what it exchanges between ranks, and
    why each faster choice declined. Identical calls may be listed once, and a backward pass is
    listed as its grouped matmuls. The bytes of an exchange are those that a rank receives in the
    forward pass: for even routing with a workspace, and for one round of an all-to-all.

    Args:
        f: A function that `jax.jit` takes.
        *args: Its arguments. Any array may be a `jax.ShapeDtypeStruct`. If one is sharded over an
            `AbstractMesh`, the answer is for Hopper GPUs.
        **kwargs: Its keyword arguments.

    Example:
        >>> print(mm.explain(mm.mega_moe, x, ids, weights, experts))
        mega_moe of ...
    """
    function, arrays = over_arrays(f, args, kwargs)
    meshes = (getattr(getattr(a, "sharding", None), "mesh", None) for a in arrays.values())
    is_abstract = any(isinstance(mesh, AbstractMesh) and not mesh.empty for mesh in meshes)
    return of_lowering(jax.jit(function).trace(arrays), "cuda" if is_abstract else None)


def of_lowering(traced: jax.stages.Traced, platform: str | None = None) -> str:
    with account.opened("f") as whole:
        traced.lower(lowering_platforms=(platform,) if platform else None)
    return "\n\n".join(map(_told, whole.inner)) or "f makes no call of jax_megamoe's ops"


def _told(call: account.Account) -> str:
    facts = sorted(dict.fromkeys(call.facts), key=lambda fact: _TOPICS.index(fact[0]))
    parts = [f"{topic:9} {text}" for topic, text in facts] + list(map(_told, call.inner))
    return f"{call.title}\n" + textwrap.indent("\n".join(parts), "  ")
