"""One of two processes with two devices each, as `cluster` starts them. It prints a report."""

import json
from unittest import mock

import jax
import numpy as np
from jax import P
from jax.experimental import multihost_utils
from support.exchanges import assert_close
from support.moe_cases import float_experts, fp8_experts, random_case
from support.sharded_moe import sharded_layer

import jax_megamoe as mm
from examples import cluster
from jax_megamoe.runtime import peer_memory

BOTH, SIZES = ("host", "ep"), {"max_tokens": 12, "hidden": 256, "top_k": 2}


def result_of(case, mesh, tokens=None, **options):
    def place(spec, tree):
        sharding = jax.NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, sharding, a.__getitem__), tree
        )

    ranks = P(mesh.axis_names)
    tokens = ranks if tokens is None else tokens
    args = *place(tokens, case.args[:3]), place(ranks, case.experts), place(P(), case.shared)
    y = sharded_layer(mesh, mesh.axis_names, tokens, **options)(*args)
    return multihost_utils.process_allgather(y, tiled=True)


def verdict(check, *args, **options):
    try:
        check(*args, **options)
    except AssertionError as error:
        return str(error)
    return "right"


def check_oracle(mesh, **options):
    case = random_case().but(shared=fp8_experts(1, 256, 64))
    y = result_of(case, mesh, **options)
    case.check(y, options.get("implementation", "cpu"), partial_sums=4)


def check_large_chunks():
    """Chunks of 4 and 8 MiB between pairs of ranks, which gloo's reduce-scatter may corrupt."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), BOTH)
    case = random_case(4 * 4096, 256, 64, dtype=np.float32).but(experts=float_experts(8, 256, 64))
    expected = case.run("cpu")
    for exchange in (("all_gather", "all_gather"), "all_to_all"):
        assert_close(result_of(case, mesh, exchange=exchange), expected, why=str(exchange))


class MockCuda:
    """Stands in for the CUDA module's peer memory. Addresses say where they came from."""

    def __init__(self, has_room=True):
        self.has_room, self.allocated, self.tables, self.released = has_room, 0, {}, []

    def allocate(self, id, device, nbytes):
        if not self.has_room:
            raise RuntimeError("no room")
        self.allocated += 1
        return f"memory {jax.process_index()}.{self.allocated - 1}"

    def export_memory(self, address):
        return address.encode()

    def import_memory(self, id, device, handle):
        return f"mapped {handle.decode()}"

    def enable_peer_access(self, device, peer):
        pass

    def register_rank(self, id, device, rank, peers, *request):
        self.tables[rank] = peers

    def disconnect_workspace(self, id):
        self.released.append("disconnect")

    def free_workspace(self, id):
        self.released.append("free")


def connect(mesh, module, nbytes=1024):
    try:
        with mock.patch.object(peer_memory, "_find_module", return_value=(module, None)):
            peer_memory.connect(mesh, ("ep",), peer_memory.Request(nbytes, (1,), 1.0)).close()
    except (ValueError, RuntimeError) as error:
        return {"error": str(error), "released": module.released}
    return module.tables


def on_hosts_of_their_own():
    return mock.patch("socket.gethostname", return_value=f"host{jax.process_index()}")


def across_processes():
    """Every rank is every other's peer."""
    process, mesh = jax.process_index(), jax.sharding.Mesh(jax.devices(), ("ep",))
    if process == 1:  # Puts this process's ids ahead of the other's.
        mm.PeerWorkspace.for_moe(mesh.abstract_mesh, "ep", **SIZES)
    workspace = mm.PeerWorkspace.for_moe(mesh, "ep", **SIZES)
    report = {"id": workspace.memory.id}
    report["verdicts"] = {
        "sharded": verdict(check_oracle, mesh),
        "replicated": verdict(check_oracle, mesh, tokens=P()),
        "reference": verdict(check_oracle, mesh, implementation="reference"),
        "with a workspace": verdict(check_oracle, mesh, workspace=workspace),
        "large chunks": verdict(check_large_chunks),
    }
    try:
        check_oracle(mesh, workspace=workspace, implementation="interpret")
    except NotImplementedError as error:
        report["interpret"] = str(error)
    report["tables"] = connect(mesh, MockCuda())
    report["sizes"] = connect(mesh, MockCuda(), nbytes=1024 + process)
    report["memory"] = connect(mesh, MockCuda(has_room=process == 0))
    with on_hosts_of_their_own():
        report["hosts"] = connect(mesh, MockCuda())
    return report


def within_hosts():
    """Each process is a host, and its two ranks are peers."""
    process, mesh = jax.process_index(), jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), BOTH)
    report = {"tables": connect(mesh, MockCuda())}
    report["sizes"] = connect(mesh, MockCuda(), nbytes=1024 + process)
    report["memory"] = connect(mesh, MockCuda(has_room=process == 0))
    report["hosts"] = connect(jax.sharding.Mesh(mesh.devices.T, BOTH), MockCuda())
    with mm.PeerWorkspace.for_moe(mesh, "ep", **SIZES) as workspace:
        options = {"workspace": workspace, "implementation": "interpret"}
        report["verdict"] = verdict(check_oracle, mesh, exchange="all_to_all", **options)
        workspace.check()
    return report


with cluster.joined():
    report = {"across processes": across_processes()}
    with on_hosts_of_their_own():
        report["within hosts"] = within_hosts()
    print(json.dumps(report))
