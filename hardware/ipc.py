"""Opens a workspace's memory from a second process, and shows that both see the same bytes.

Each writes after the other has mapped the memory, so a mere copy would not pass.
"""

import ctypes
import multiprocessing
import random
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.shared_memory import SharedMemory

_NBYTES = (3 << 20) + 512  # More than one of the driver's 2 MiB pages.
_WORKSPACE, _DEVICE = 1, 0


class DeviceMemory:
    """Comes from the functions that a `PeerWorkspace` uses. Only its copies go to the driver."""

    def __init__(self, handle: bytes | None = None) -> None:
        from jax_megamoe import _cuda

        self._module, self._driver = _cuda, ctypes.CDLL("libcuda.so.1")
        if handle is None:
            address = _cuda.allocate(_WORKSPACE, _DEVICE, _NBYTES)
            self.handle = _cuda.export_memory(address)
        else:
            address = _cuda.import_memory(_WORKSPACE, _DEVICE, handle)
        self._address, context = ctypes.c_uint64(address), ctypes.c_void_p()
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _DEVICE)
        self._call("cuCtxSetCurrent", context)

    def write(self, data: bytes) -> None:
        self._call("cuMemcpyHtoD_v2", self._address, data, ctypes.c_size_t(_NBYTES))
        self._call("cuCtxSynchronize")  # A copy from pageable memory may return before it lands.

    def read(self) -> bytes:
        buffer = ctypes.create_string_buffer(_NBYTES)
        self._call("cuMemcpyDtoH_v2", buffer, self._address, ctypes.c_size_t(_NBYTES))
        return buffer.raw

    def close(self) -> None:
        self._module.disconnect_workspace(_WORKSPACE)
        self._module.free_workspace(_WORKSPACE)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUresult {status}")


class HostMemory:
    """Stands in for `DeviceMemory` in a rehearsal."""

    def __init__(self, handle: str | None = None) -> None:
        self._owner = handle is None
        self._memory = SharedMemory(handle, create=self._owner, size=_NBYTES)
        self.handle = self._memory.name

    def write(self, data: bytes) -> None:
        self._memory.buf[:_NBYTES] = data

    def read(self) -> bytes:
        return bytes(self._memory.buf[:_NBYTES])

    def close(self) -> None:
        self._memory.close()
        if self._owner:
            self._memory.unlink()


Open = Callable[..., DeviceMemory | HostMemory]


def exchange(open_memory: Open) -> list[str]:
    """What went wrong, if anything."""
    processes = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    ours, theirs = processes.Pipe()
    memory = open_memory()
    guest = processes.Process(target=_be_guest, args=(open_memory, memory.handle, theirs))
    guest.start()
    theirs.close()
    try:
        checks = {"a new workspace is not all zeros": ours.recv()}
        memory.write(_pattern(1))
        ours.send("written")
        checks["the second process does not see the first one's bytes"] = ours.recv()
        saw_guest = memory.read() == _pattern(2)
        checks["the first process does not see the second one's bytes"] = saw_guest
    finally:
        ours.close()
        guest.join()
        memory.close()
    checks["the second process failed to let go"] = guest.exitcode == 0
    return [fault for fault, passed in checks.items() if not passed]


def _be_guest(open_memory: Open, handle: bytes | str, owner: Connection) -> None:
    memory = open_memory(handle)
    owner.send(memory.read() == bytes(_NBYTES))
    owner.recv()
    saw_owner = memory.read() == _pattern(1)
    memory.write(_pattern(2))
    owner.send(saw_owner)
    memory.close()


def _pattern(seed: int) -> bytes:
    return random.Random(seed).randbytes(_NBYTES)


if __name__ == "__main__":
    kind, name = (HostMemory, "host") if "--rehearse" in sys.argv else (DeviceMemory, "GPU")
    if faults := exchange(kind):
        sys.exit("; ".join(faults))
    print(f"Two processes saw each other's {_NBYTES:,} bytes of {name} memory")
