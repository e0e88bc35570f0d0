"""Joins a job of `jax.distributed`, or starts a whole one on this machine.

A process learns its part from JAX_COORDINATOR_ADDRESS, NUM_PROCESSES and PROCESS_ID. Under Slurm
or Open MPI none of them is needed, since JAX asks the scheduler.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import jax

HEARTBEAT_S = 30
"""A process that is silent for this long counts as dead, and JAX ends all the others."""


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Makes `jax.devices()` those of the whole job. An exception ends this process at once."""
    part: dict[str, Any] = {}
    if "PROCESS_ID" in os.environ:
        part["process_id"] = int(os.environ["PROCESS_ID"])
        part["num_processes"] = int(os.environ["NUM_PROCESSES"])
        part["cluster_detection_method"] = "deactivate"
    jax.distributed.initialize(**part, heartbeat_timeout_seconds=HEARTBEAT_S)
    try:
        yield
    except BaseException:
        # At a normal exit JAX waits five minutes for the others, which are waiting for this one.
        try:
            traceback.print_exc()
            sys.stdout.flush()
        finally:
            os._exit(1)


@contextlib.contextmanager
def started(
    arguments: Sequence[object], count: int, cpu_devices: int | None, **options: Any
) -> Iterator[list[subprocess.Popen]]:
    """Starts `python *arguments` that many times, as one job. None of them outlives the block.

    Each gets that many CPU devices, or with `None` a GPU of its own. `options` are for `Popen`.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    job = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    job["NUM_PROCESSES"] = str(count)
    command = [sys.executable, *map(str, arguments)]
    with contextlib.ExitStack() as stack:
        processes = []
        for index in range(count):
            own = {"PROCESS_ID": str(index), **_devices(index, cpu_devices)}
            process = subprocess.Popen(command, env=os.environ | job | own, **options)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def _devices(index: int, cpu_devices: int | None) -> dict[str, str]:
    if cpu_devices is None:
        return {"JAX_LOCAL_DEVICE_IDS": str(index)}
    return {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(cpu_devices)}


def run(arguments: Sequence[object], count: int, cpu_devices: int | None) -> None:
    """Waits for a job that is `started` here. The first process to fail ends it."""
    with started(arguments, count, cpu_devices) as processes:
        while (codes := [process.poll() for process in processes]) != [0] * count:
            for index, code in enumerate(codes):
                if code:
                    raise SystemExit(f"process {index} of {count} ended with status {code}")
            time.sleep(0.1)
