"""Runs steps, each in its own process group and with its own time limit."""

import contextlib
import dataclasses
import itertools
import json
import os
import pathlib
import re
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import IO, Any, Literal

ROOT = pathlib.Path(__file__).resolve().parents[1]

Status = Literal["passed", "failed", "timed out", "not reached", "skipped"]
Command = Sequence[str | pathlib.Path]

_TRACEBACK_S = 1  # For Python to say where it hung.


@dataclasses.dataclass(frozen=True)
class Step:
    """Commands that run in turn, in the repository's root, until one fails.

    Attributes:
        why_skipped: Set where this machine cannot take the step.
        must_print: A pattern without which an exit status of 0 proves nothing.
        unsupported: A pattern by which a tool says that it does not work on this host.
        data: A JSON file that the commands keep up to date. It counts even after a timeout.
        essential: If it does not pass, no later step is tried.
        shares_machine: It times nothing, so it may run beside neighbours that say the same.
    """

    name: str
    limit_s: float
    commands: Sequence[Command]
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    why_skipped: str | None = None
    must_print: str = ""
    unsupported: str | None = None
    data: pathlib.Path | None = None
    essential: bool = False
    shares_machine: bool = False


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    status: Status
    detail: str
    seconds: float = 0.0
    data: Any = None
    stdout: str = ""
    stderr: str = ""

    @property
    def is_bad(self) -> bool:
        return self.status not in ("passed", "skipped")


def run_steps(steps: Sequence[Step], budget_s: float, at_once: int) -> Iterator[Result]:
    """Yields each result as it comes. Leaves no process behind, however it ends.

    Where the limits add up to more than `budget_s`, a step gets its share of the time that is left.
    So one that hangs takes nothing from a later one, and one that is quick passes its time on.
    """
    deadline, stop, blocked_by = time.monotonic() + budget_s, threading.Event(), None
    stages = [[*s] for _, s in itertools.groupby(steps, lambda s: s.shares_machine or s.name)]
    longest = [_longest_s(stage, at_once) for stage in stages]
    with ThreadPoolExecutor(at_once) as pool:
        try:
            for idx, stage in enumerate(stages):
                if blocked_by:
                    yield from (Result(step.name, "not reached", blocked_by) for step in stage)
                    continue
                # Without an essential step the later ones have no use for their time.
                is_essential = any(step.essential for step in stage)
                wanted_s = longest[idx] if is_essential else sum(longest[idx:])
                share = min(1, (deadline - time.monotonic()) / (wanted_s or 1))
                running = [pool.submit(_run, step, share * step.limit_s, stop) for step in stage]
                for done in as_completed(running):
                    yield (result := done.result())
                    if result.is_bad and is_essential:
                        blocked_by = f"{result.name} did not pass"
        finally:
            stop.set()


def _longest_s(stage: Sequence[Step], at_once: int) -> float:
    """How long the stage takes if every step runs to its limit."""
    workers = [0.0] * at_once
    for step in stage:
        workers[workers.index(min(workers))] += 0 if step.why_skipped else step.limit_s
    return max(workers)


def _run(step: Step, limit_s: float, stop: threading.Event) -> Result:
    if step.why_skipped:
        return Result(step.name, "skipped", step.why_skipped)
    if stop.is_set() or limit_s <= 0:
        return Result(step.name, "not reached", "no time was left")
    start = time.monotonic()
    end, code = start + limit_s, 0
    # Files, because a pipe would stay open for as long as any stray child lives.
    with tempfile.TemporaryFile(buffering=0) as out, tempfile.TemporaryFile(buffering=0) as err:
        for command in step.commands:
            if (code := _run_command(command, step.environment, out, err, end, stop)) != 0:
                break
        stdout, stderr = _read(out), _read(err)
    status, detail = _judge(step, code, stdout, stderr)
    try:
        data = json.loads(step.data.read_bytes()) if step.data and step.data.exists() else None
    except ValueError as error:
        status, detail, data = "failed", f"{step.data.name} is not JSON: {error}", None
    return Result(step.name, status, detail, time.monotonic() - start, data, stdout, stderr)


def _run_command(
    command: Command,
    environment: Mapping[str, str],
    out: IO[bytes],
    err: IO[bytes],
    end: float,
    stop: threading.Event,
) -> int | None:
    """The exit status, or `None` if it had to be stopped."""
    err.write(f"$ {shlex.join(map(str, command))}\n".encode())
    try:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **environment},
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            process_group=0,
        )
    except OSError as error:
        err.write(f"{error}\n".encode())
        return 127
    while process.poll() is None and time.monotonic() < end and not stop.wait(0.05):
        pass
    code = process.poll()
    for kind in (signal.SIGABRT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, kind)
        # A process that is stuck in the driver may outlast even SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_TRACEBACK_S)
    return code


def _judge(step: Step, code: int | None, stdout: str, stderr: str) -> tuple[Status, str]:
    if step.unsupported and (found := re.search(f".*({step.unsupported}).*", stdout + stderr)):
        return "skipped", f"not supported on this host: {found[0].strip('= ')}"
    if code is None:
        return "timed out", ""
    if code != 0:
        return "failed", f"exit status {code}: {_last_line(stdout or stderr)}"
    if not step.must_print:
        return "passed", ""
    if found := re.findall(f".*(?:{step.must_print}).*", stdout):
        return "passed", found[-1].strip("= ")
    return "failed", f"it never printed {step.must_print!r}: {_last_line(stdout)}"


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def _last_line(text: str) -> str:
    return text.rstrip().rpartition("\n")[2].strip("= ")
