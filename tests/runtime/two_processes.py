"""`two_processes.py PORT INDEX` is one of two processes with two devices each. Prints a report."""

import json
import sys
from unittest import mock

import jax
from jax import P
from jax.experimental import multihost_utils
from support.moe_cases import fp8_experts, random_case
from support.sharded_moe import sharded_layer

import jax_megamoe as mm
from jax_megamoe.runtime import peer_memory

port, process = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
mesh = jax.sharding.Mesh(jax.devices(), ("ep",))
case = random_case().but(shared=fp8_experts(1, 256, 64))


def verdict(tokens, **options):
    def place(spec, tree):
        sharding = jax.NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, sharding, a.__getitem__), tree
        )

    args = *place(tokens, case.args[:3]), place(P("ep"), case.experts), place(P(), case.shared)
    y = sharded_layer(mesh, tokens=tokens, **options)(*args)
    whole = multihost_utils.process_allgather(y, tiled=True)
    try:
        case.check(whole, options.get("implementation", "cpu"), partial_sums=4)
    except AssertionError as error:
        return str(error)
    return "right"


class MockCuda:
    """Stands in for the CUDA module's peer memory. Addresses say where they came from."""

    def __init__(self, has_room=True):
        self.has_room, self.allocated, self.tables, self.released = has_room, 0, {}, []

    def allocate(self, id, device, nbytes):
        if not self.has_room:
            raise RuntimeError("no room")
        self.allocated += 1
        return f"memory {process}.{self.allocated - 1}"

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


def join(module, nbytes=1024):
    memory = peer_memory.PeerMemory(9, module, spans_processes=True)
    try:
        peer_memory.join(
            memory, peer_memory.peer_groups(mesh, ("ep",)), peer_memory.Request(nbytes, (1,), 1.0)
        )
    except (ValueError, RuntimeError) as error:
        return {"error": str(error), "released": module.released}
    return module.tables


sizes = {"max_tokens": 6, "hidden": 256, "top_k": 2}
if process == 1:  # Puts this process's ids ahead of the other's.
    mm.PeerWorkspace.for_moe(mesh.abstract_mesh, "ep", **sizes)
workspace = mm.PeerWorkspace.for_moe(mesh, "ep", **sizes)
report = {"id": workspace.memory.id}
report["verdicts"] = {
    "sharded": verdict(P("ep")),
    "replicated": verdict(P()),
    "reference": verdict(P("ep"), implementation="reference"),
    "with a workspace": verdict(P("ep"), workspace=workspace),
}
try:
    verdict(P("ep"), workspace=workspace, implementation="interpret")
except NotImplementedError as error:
    report["interpret"] = str(error)
report["tables"] = join(MockCuda())
report["sizes"] = join(MockCuda(), nbytes=1024 + process)
report["memory"] = join(MockCuda(has_room=process == 0))
with mock.patch("socket.gethostname", return_value=f"host{process}"):
    report["hosts"] = join(MockCuda())
print(json.dumps(report))
