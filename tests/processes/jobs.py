"""Runs a job's processes, and lets each end by itself."""

import os
import pathlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

from examples import cluster

ROOT = pathlib.Path(__file__).parents[2]


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str


def outcomes_of(arguments, count, devices=1, awaited=None):
    """Of the first `awaited` processes, or of all. No other is killed before those have ended."""

    def outcome_of(process):
        streams = process.communicate(timeout=900)
        return Outcome(process.returncode, *streams)

    search = [ROOT, ROOT / "tests", ROOT / "examples", os.environ.get("PYTHONPATH")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with (
        mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(map(str, filter(None, search)))),
        ThreadPoolExecutor(count) as pool,
        cluster.started(arguments, count, devices, **pipes) as processes,
    ):
        return list(pool.map(outcome_of, processes[:awaited]))
