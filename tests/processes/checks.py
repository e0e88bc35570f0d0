"""What each process of run.py checks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from support import exchanges, matmul_cases, moe_cases, tolerance
from support.sharded_moe import sharded_layer

import jax_megamoe as mm

_TIMEOUT_S = 20
_RANKS, _TWO_HOPS = ("host", "ep"), ("all_to_all", "all_gather")


def check_both_ops(implementation: str) -> None:
    _check_moe(Mesh(jax.devices(), ("ep",)), implementation)
    count = jax.device_count()
    for rows, scatter_axis in ((4, None), (96, None), (96, 0)):  # One shot, two shots, scattered.
        _check_matmul(count, count * rows, scatter_axis, implementation)


def check_exchanges(implementation: str) -> None:
    """Four devices or more pose as two hosts."""
    count = jax.device_count()
    mesh = Mesh(np.reshape(jax.devices(), (2 if count > 2 and count % 2 == 0 else 1, -1)), _RANKS)
    placement = mm.place_experts(np.arange(2 * count) ** 2, count, spare=1)
    _check_exchange(mesh, implementation, 2, exchange="all_to_all", placement=placement)
    # With two slots, most tokens would need both hosts, and a round would have room for all.
    _check_exchange(mesh, implementation, 1, exchange=_TWO_HOPS)
    sizes = {"max_tokens": 2 * 48, "hidden": 128, "top_k": 1}
    with mm.PeerWorkspace.for_moe(mesh, "ep", **sizes, timeout_s=_TIMEOUT_S) as workspace:
        _check_exchange(mesh, implementation, 1, exchange=_TWO_HOPS, workspace=workspace)
        workspace.check()


def _check_exchange(mesh: Mesh, implementation: str, top_k: int, **options: Any) -> None:
    """The result and the gradients, in one round and in several."""
    case = moe_cases.random_case(48 * mesh.size, 128, 64, 2 * mesh.size, top_k)
    placed = jax.tree.map(lambda a: a[options.get("placement", ...)], case.experts)
    constants = _place(mesh, P(_RANKS), placed), None
    layer = sharded_layer(mesh, _RANKS, implementation=implementation, **options)
    layer = exchanges.with_gradients(layer)
    for ids in (case.ids, case.ids % 2):
        one = case.but(ids=ids)
        y, gradients = _whole(layer(*_place(mesh, P(_RANKS), one.args[:3]), constants=constants))
        one.check(y, implementation, partial_sums=2)
        dy = np.asarray(jnp.cos(case.x), float)
        one.check_gradients((*gradients, case.experts, None), dy, implementation)


def _check_moe(mesh: Mesh, implementation: str) -> None:
    sizes = {"max_tokens": 96, "hidden": 256, "top_k": 2}
    with mm.PeerWorkspace.for_moe(mesh, "ep", **sizes, timeout_s=_TIMEOUT_S) as workspace:
        collectives = sharded_layer(mesh, implementation=implementation)
        peers = sharded_layer(mesh, implementation=implementation, workspace=workspace)
        for seed in range(3):
            case = moe_cases.random_case(96 * mesh.size, experts=2 * mesh.size, seed=seed)
            arguments = (*_place(mesh, P("ep"), case.args), None)
            summed = _whole(collectives(*arguments))
            case.check(summed, implementation, partial_sums=mesh.size)
            y = _whole(peers(*arguments))
            workspace.check()
            if implementation == "cuda":
                case.check(y, implementation)
                tolerance.assert_same_bits(y, case.run(implementation))
            else:  # The reference takes the collectives, even with a workspace.
                tolerance.assert_same_bits(y, summed)


def _check_matmul(count: int, rows: int, scatter_axis: int | None, implementation: str) -> None:
    case = matmul_cases.Case.random("bf16", rows, 128, 272, ranks=count, terms="bias residual")
    with case.workspace(implementation, timeout_s=_TIMEOUT_S) as workspace:
        specs = case.in_specs(P() if scatter_axis is None else P("tp"))
        operands = _place(case.mesh(implementation), specs, case.operands)
        call = jax.jit(case.sharded(implementation, scatter_axis, workspace=workspace))
        y = _whole(call(*operands))
        workspace.check()
        case.assert_matches(y, implementation, wire_dtype=y.dtype)


def _place(mesh: Mesh, specs: Any, tree: Any) -> Any:
    def place(spec: P, array: Any) -> jax.Array:
        sharding = jax.NamedSharding(mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return jax.tree.map(place, jax.tree.broadcast(specs, tree), tree)


def _whole(tree: Any) -> Any:
    return multihost_utils.process_allgather(tree, tiled=True)
