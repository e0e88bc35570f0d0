"""Allocates a workspace on each device and gives every rank the addresses of its peers.

Addresses come from CUDA peer access within a process and from CUDA IPC between processes. The
interpreter's module offers the same functions over host memory. Peers share a host, while the mesh
may span many, and need not have all of a job's processes.
"""

import collections
import dataclasses
import hashlib
import math
import pickle
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_megamoe.runtime import choice, native
from jax_megamoe.runtime.axes import Axes


@dataclasses.dataclass(frozen=True)
class Request:
    """What each rank's workspace must hold. All processes must ask for the same."""

    nbytes: int
    capacity: tuple[int, ...]
    timeout_s: float
    spare_sms: int = 0


@dataclasses.dataclass
class PeerMemory:
    """This process's part of a workspace. The native registry holds its addresses under `id`.

    Attributes:
        spans_processes: Whether any rank has a peer in another process.
        delegates: A device from each process of the mesh, through which those processes talk.
    """

    id: int
    module: ModuleType | None = None
    why_absent: str | None = None
    spans_processes: bool = False
    delegates: tuple[Any, ...] = ()
    closed: bool = False

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # A compiled program may still use the memory, and holds no reference to this. At exit this
        # module's globals may be gone, hence the default.
        if self.module and not self.closed and not exiting():
            message = "a PeerWorkspace was dropped without close(), and keeps its memory"
            warnings.warn(message, ResourceWarning, stacklevel=1)

    def refusal(self) -> str | None:
        """Why no kernel can use this memory, or `None` if one can."""
        return self.why_absent and f"its workspace has no peer memory, as {self.why_absent}"

    def failure(self) -> str:
        return self.module.workspace_failure(self.id) if self.module else ""

    def close(self) -> None:
        if self.module and not self.closed:
            self.module.disconnect_workspace(self.id)
            # Memory must outlive every other process's mapping of it.
            if self.spans_processes:
                _gather_objects(None, self.delegates)
            self.module.free_workspace(self.id)
        self.closed = True


_creating = threading.Lock()
_times_made: collections.Counter[str] = collections.Counter()


def bytes_on_each_rank(
    op: str, mesh: Mesh | AbstractMesh, axes: Axes, capacity: tuple[int, ...]
) -> int:
    """As the module that would use the workspace lays it out, or 0 if none would."""
    module, _ = _find_module(mesh, axes)
    if module is None:
        return 0
    num_ranks = math.prod(mesh.shape[axis] for axis in axes)
    if num_ranks > module.max_ranks:
        raise ValueError(
            f"a workspace joins at most {module.max_ranks} ranks, but {axes} has {num_ranks}"
        )
    return getattr(module, f"{op}_workspace_bytes")(num_ranks, *capacity)


def connect(mesh: Mesh | AbstractMesh, axes: Axes, request: Request) -> PeerMemory:
    """Allocates on this process's devices of `mesh`. Devices along `axes` become peers."""
    if isinstance(mesh, AbstractMesh):
        return PeerMemory(_new_id(dict(mesh.shape), axes, request))
    groups = peer_groups(mesh, axes)
    workspace_id = _new_id([[device.id for device in group] for group in groups], request)
    if not mesh.local_devices:
        return PeerMemory(workspace_id)
    module, why_absent = _find_module(mesh, axes)
    delegates = _one_for_each_process(mesh.devices.flat)
    memory = PeerMemory(workspace_id, module, why_absent, _spans_processes(groups), delegates)
    if module:
        join(memory, groups, request)
    return memory


def _find_module(mesh: Mesh | AbstractMesh, axes: Axes) -> tuple[ModuleType | None, str | None]:
    """The native module whose kernels use a workspace on `mesh`, or else why there is none."""
    if isinstance(mesh, AbstractMesh):
        # Its programs are lowered for GPUs, which need not be this machine's.
        name, reason = "cuda", native.why_unavailable("cuda")
    elif mesh.devices.flat[0].platform == "gpu":
        name, reason = "cuda", choice.why_not_here("cuda", "cuda")
    elif mesh.devices.flat[0].platform == "cpu" and not _spans_processes(peer_groups(mesh, axes)):
        name, reason = "interpret", choice.why_not_here("interpret", "cpu")
    else:
        return None, "its ranks are not GPUs, nor in one process"
    return (None, reason) if reason else (native.load(name), None)


def _spans_processes(groups: Sequence[Sequence[Any]]) -> bool:
    return any(len(_one_for_each_process(group)) > 1 for group in groups)


def _one_for_each_process(devices: Iterable[Any]) -> tuple[Any, ...]:
    return tuple({device.process_index: device for device in devices}.values())


def connect_virtual(implementation: str, device: Any, ranks: int, request: Request) -> PeerMemory:
    """Allocates for several ranks on one device, for `kernel_call.run_on_virtual_ranks`."""
    memory = PeerMemory(_new_id(device.id, ranks, request), native.load(implementation))
    join(memory, [[device] * ranks], request)
    return memory


def peer_groups(mesh: Mesh, axes: Axes) -> list[list[Any]]:
    """The sets of devices that are each other's peers, each in the order of `lax.axis_index`."""
    positions = [mesh.axis_names.index(axis) for axis in axes]
    devices = np.moveaxis(mesh.devices, positions, range(-len(axes), 0))
    return devices.reshape(-1, np.prod(devices.shape[-len(axes) :])).tolist()


def join(memory: PeerMemory, groups: Sequence[Sequence[Any]], request: Request) -> None:
    """Allocates, exchanges addresses and registers. If any process fails, all free and raise."""
    module: Any = memory.module
    members = {(g, rank): d for g, group in enumerate(groups) for rank, d in enumerate(group)}
    local = {key: d for key, d in members.items() if d.process_index == jax.process_index()}
    addresses: dict[tuple[int, int], int] = {}

    def allocate() -> dict[tuple[int, int], Any]:
        for key, device in local.items():
            addresses[key] = module.allocate(memory.id, _ordinal(device), request.nbytes)
        handles = module.export_memory if memory.spans_processes else lambda address: None
        return {key: (socket.gethostname(), request, handles(addresses[key])) for key in local}

    def reach(device: Any, peer: tuple[int, int]) -> int:
        if peer in local:
            module.enable_peer_access(_ordinal(device), _ordinal(local[peer]))
            return addresses[peer]
        host, _, handle = offers[peer]
        _check_same_host(peer[1], host)
        return module.import_memory(memory.id, _ordinal(device), handle)

    def register() -> dict[Any, Any]:
        for (_, rank), (host, theirs, _) in offers.items():
            if theirs != request:
                raise ValueError(
                    f"rank {rank} on {host} asked for another workspace: {theirs}, not {request}"
                )
        for (group, rank), device in local.items():
            peers = [reach(device, (group, peer)) for peer in range(len(groups[group]))]
            module.register_rank(
                memory.id, _ordinal(device), rank, peers, *dataclasses.astuple(request)
            )
        return {}

    offers = _together(memory, allocate)
    _together(memory, register)


def _ordinal(device: Any) -> int:
    """How XLA names a device to a handler: a GPU as CUDA does, and a CPU by its id in the job."""
    return device.id if device.platform == "cpu" else device.local_hardware_id


def _check_same_host(rank: int, host: str) -> None:
    if host != socket.gethostname():
        raise ValueError(
            f"a workspace needs its ranks on one host, but rank {rank} is on {host} and this "
            f"process on {socket.gethostname()}: make it for axes within a host, or leave it out"
        )


def _together(memory: PeerMemory, step: Any) -> dict[Any, Any]:
    """Runs `step` in each process and merges the results, so none waits for one that failed."""
    try:
        outcome = step()
    except (ValueError, RuntimeError) as error:
        outcome = error
    outcomes = _gather_objects(outcome, memory.delegates)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            memory.close()
            raise outcome
    return {key: value for outcome in outcomes for key, value in outcome.items()}


def _gather_objects(value: Any, delegates: tuple[Any, ...]) -> list[Any]:
    """Each process's value, once all have brought theirs."""
    if len(delegates) < 2:
        return [value]
    mesh, data = Mesh(delegates, ("processes",)), np.frombuffer(pickle.dumps(value), np.uint8)
    longest = _gather(np.array([data.size], np.int32), mesh).max()
    rows = _gather(np.pad(data, (0, longest - data.size)), mesh)
    return [pickle.loads(row.tobytes()) for row in rows]


def _gather(row: np.ndarray, mesh: Mesh) -> np.ndarray:
    """JAX's `process_allgather` would also wait for the processes that are not in the mesh."""
    sharding = NamedSharding(mesh, PartitionSpec("processes"))
    with jax.set_mesh(mesh):
        rows = jax.make_array_from_callback((mesh.size, row.size), sharding, lambda _: row[None])
        return np.asarray(jax.jit(lambda rows: rows, out_shardings=PartitionSpec())(rows))


def _new_id(*description: Any) -> int:
    """It is compiled into programs, so it follows from what all processes and all runs agree on.

    None is used twice: a captured launch would reach the memory of the workspace before.
    """
    key = repr(description)
    with _creating:
        _times_made[key] += 1
        digest = hashlib.sha256(f"{key} {_times_made[key]}".encode()).digest()
    return int.from_bytes(digest[:7]) + 1
