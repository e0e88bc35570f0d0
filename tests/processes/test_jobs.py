"""Training across processes, and what the others do when one fails. All are on loopback."""

import pathlib
import re
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from processes.jobs import ROOT, outcomes_of

import jax_megamoe as mm
from benchmarks import exchanges
from examples import cluster

# Each process adds up a number for ever. The last one does something else at the fourth sum.
SUMS = """
import itertools, os, signal, jax, cluster
from jax.experimental import multihost_utils
cluster.HEARTBEAT_S = 10
with cluster.joined():
    for step in itertools.count():
        if step == 3 and jax.process_index() == 1:
            {trouble}
        print(multihost_utils.process_allgather(step).sum(), flush=True)
"""

WITHOUT_THE_LAST_PROCESS = """
import jax, numpy as np, cluster, jax_megamoe as mm
with cluster.joined():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("host", "ep"))
    with mm.PeerWorkspace.for_moe(mesh, "ep", max_tokens=8, hidden=128, top_k=2) as workspace:
        print("has memory:", workspace.memory.module is not None)
"""


@pytest.fixture(autouse=True)
def quick_compilation_in_each_process(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


def train(*arguments):
    command = [sys.executable, ROOT / "examples/many_hosts.py", "--steps", "6", *arguments]
    return subprocess.check_output(command, text=True, timeout=900)


def numbers(pattern, printed):
    return np.array(re.findall(pattern, printed), float)


def test_the_example_trains_on_four_processes_as_on_one_device():
    four, one = train(), train("--processes", "1", "--devices", "1")
    assert "4 processes, as the mesh {'host': 4, 'ep': 2}" in four
    losses = numbers(r"loss ([\d.]+)", four)
    assert len(losses) == 6 and (np.diff(losses) < 0).all() and losses[-1] < 0.8 * losses[0]
    np.testing.assert_allclose(losses, numbers(r"loss ([\d.]+)", one), rtol=1e-5)
    (room,) = numbers(r"rounds of (\d+) tokens", four)
    assert numbers(r"up to (\d+) tokens", four).max() > 2 * room


def test_the_others_fail_when_one_is_killed_within_a_later_round():
    script = pathlib.Path(__file__).with_name("dying.py")
    *survivors, killed = outcomes_of([script, "--join", "--hosts", 2], 4)
    assert killed.status == -signal.SIGKILL, killed.stderr
    assert numbers(r"step +(\d+)", survivors[0].stdout).tolist() == [0, 1]
    for survivor in survivors:
        assert survivor.status != 0
        assert re.search(r"Gloo .* failed|JAX distributed service detected", survivor.stderr)


def test_an_exception_in_one_process_is_shown_and_fails_the_other():
    other, failed = outcomes_of(["-c", SUMS.format(trouble="raise OSError('a bad file')")], 2)
    assert failed.status == 1 and failed.stderr.endswith("OSError: a bad file\n")
    assert other.status == 1 and re.search("Gloo .* failed", other.stderr)
    assert other.stdout.endswith("0\n2\n4\n")


def test_a_process_that_falls_silent_fails_the_other():
    silence = "os.kill(os.getpid(), signal.SIGSTOP)"  # Its sockets stay open, as a lost host's do.
    (other,) = outcomes_of(["-c", SUMS.format(trouble=silence)], 2, awaited=1)
    assert other.status != 0 and "heartbeat" in other.stderr
    assert other.stdout.endswith("0\n2\n4\n")


def test_the_launcher_ends_a_job_whose_process_fails_before_it_joins():
    program = (
        "import os, signal; os._exit(3) if os.environ['PROCESS_ID'] == '1' else signal.pause()"
    )
    with pytest.raises(SystemExit, match="process 1 of 2 ended with status 3"):
        cluster.run(["-S", "-c", program], 2, cpu_devices=1)


def test_a_workspace_waits_for_no_process_outside_its_mesh():
    outcomes = outcomes_of(["-c", WITHOUT_THE_LAST_PROCESS], 3, devices=2)
    assert [outcome.status for outcome in outcomes] == [0, 0, 0], outcomes
    assert [outcome.stdout.split()[-1] for outcome in outcomes] == ["True", "True", "False"]


def test_an_exception_leaves_a_workspace_without_waiting_for_peers_in_other_processes():
    mesh = jax.sharding.AbstractMesh((2,), ("ep",))
    workspace = mm.PeerWorkspace.for_moe(mesh, "ep", max_tokens=8, hidden=128, top_k=2)
    workspace.memory.spans_processes = True
    with pytest.raises(OSError, match="a bad file"), workspace:
        raise OSError("a bad file")
    assert not workspace.memory.closed


@pytest.mark.long
def test_the_benchmark_times_every_exchange():
    (section,) = exchanges.across_processes(seconds=0)
    assert len(section.rows) == 6
    assert all(" ms" in row[name] for row in section.rows for name in exchanges.EXCHANGES)
