"""The hardware script's bookkeeping, on steps that only pretend."""

import dataclasses
import json
import pathlib
import re
import shlex
import sys
import time
import tomllib
from types import SimpleNamespace

import pytest

from benchmarks import __main__ as benchmark
from benchmarks.hopper import plan
from hardware import __main__ as script
from hardware import ipc, runner, steps
from hardware.runner import Step

H100 = "0, GPU-aa, NVIDIA H100 80GB HBM3, 580.1, 81559 MiB, 700.00 W"


def python(name, code, limit_s=60, **fields):
    return Step(name, limit_s, [[sys.executable, "-S", "-c", code]], **fields)


def run(*some_steps, budget_s=120, at_once=1):
    return {result.name: result for result in runner.run_steps(some_steps, budget_s, at_once)}


def statuses(results):
    return {name: result.status for name, result in results.items()}


def is_alive(pid):
    status = pathlib.Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Sets what a stand-in for nvidia-smi lists."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(*lines):
        tool = tmp_path / "nvidia-smi"
        tool.write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
        tool.chmod(0o755)

    return install


def test_a_hung_step_costs_only_itself_and_leaves_no_process(tmp_path):
    data = tmp_path / "data.json"
    stubborn = f"trap '' ABRT TERM; echo '[1]' > {data}; sleep 600 & echo $!; wait"
    hung = Step("hung", 1, [["sh", "-c", stubborn], ["echo", "never"]], data=data)
    results = run(hung, python("next", "pass"))
    assert statuses(results) == {"hung": "timed out", "next": "passed"}
    assert results["hung"].data == [1]
    child, deadline = int(results["hung"].stdout), time.monotonic() + 30
    while is_alive(child) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_alive(child)


def test_a_hung_step_takes_only_its_share_of_the_budget():
    results = run(
        Step("hung", 600, [["sleep", "600"]]), python("late", "pass", limit_s=6000), budget_s=20
    )
    assert statuses(results) == {"hung": "timed out", "late": "passed"}


def test_an_essential_step_may_take_the_whole_budget():
    build = Step("build", 60, [["sleep", "1"]], essential=True)
    results = run(build, python("late", "pass", limit_s=60_000), budget_s=60)
    assert statuses(results) == {"build": "passed", "late": "passed"}


def test_a_step_that_crashes_or_leaves_half_a_file_costs_only_itself(tmp_path):
    data = tmp_path / "data.json"
    results = run(
        Step("crash", 60, [["sh", "-c", "kill -SEGV $$"]]),
        Step("torn", 60, [["sh", "-c", f"echo '[1,' > {data}"]], data=data),
        python("next", "pass"),
    )
    assert statuses(results) == {"crash": "failed", "torn": "failed", "next": "passed"}
    assert "data.json is not JSON" in results["torn"].detail


def test_verdicts():
    results = run(
        python("wrong", "print('token 3 is off'); raise SystemExit(4)"),
        python("idle", "print('5 skipped')", must_print=r"\d+ passed"),
        python("right", "print('== 5 passed ==')", must_print=r"\d+ passed"),
        python("refused", "raise SystemExit('Device not supported')", unsupported="not supported"),
        Step("absent", 5, [["/nonexistent/tool"]]),
        python("not here", "raise SystemExit(1)", why_skipped="it needs two GPUs"),
        python("build", "raise SystemExit(1)", essential=True),
        python("after", "pass"),
    )
    assert list(statuses(results).values()) == [
        *("failed", "failed", "passed", "skipped", "failed", "skipped", "failed", "not reached")
    ]
    assert results["wrong"].detail == "exit status 4: token 3 is off"
    assert results["right"].detail == "5 passed"


def test_steps_that_share_the_machine_run_together(tmp_path):
    def meet(own, other):
        wait = f"touch {tmp_path / own}; until [ -e {tmp_path / other} ]; do sleep 0.05; done"
        return Step(own, 30, [["sh", "-c", wait]], shares_machine=True)

    assert statuses(run(meet("a", "b"), meet("b", "a"), at_once=2)) == {
        "a": "passed",
        "b": "passed",
    }


def test_results_name_the_card_and_are_written_after_every_step(
    tmp_path, gpus, monkeypatch, capsys
):
    gpus(H100)
    path = tmp_path / "out" / "results.json"
    peek = f"import json; assert json.load(open('{path}'))['steps'][0]['status'] == 'failed'"
    pretence = [python("a", "raise SystemExit('bad')"), python("b", peek), python("c", "pass")]
    monkeypatch.setattr(steps, "all_steps", lambda setting: pretence)
    assert script.main(["--out", str(path.parent), "--skip", "c"]) == 1

    results = json.loads(path.read_text())
    assert (results["card"], results["rehearsal"]) == ("NVIDIA H100 80GB HBM3", False)
    assert [(s["name"], s["status"]) for s in results["steps"]] == [
        ("a", "failed"),
        ("b", "passed"),
    ]
    assert "bad" in (path.parent / "log.txt").read_text()
    summary = capsys.readouterr().out.split("\n\n")[-1].splitlines()
    assert [line.split()[0] for line in summary] == ["NVIDIA", "a", "b", "Results"]
    assert script.main(["--out", str(path.parent), "c"]) == 0


@pytest.mark.parametrize(
    ("listed", "arguments", "message"),
    [
        ([], [], "finds no GPU"),
        ([H100], ["bild"], "among build, check"),
        ([H100], [], "lacks absent: run --prepare"),
    ],
)
def test_what_is_missing_is_said_at_once(gpus, monkeypatch, capsys, listed, arguments, message):
    gpus(*listed)
    monkeypatch.setattr(steps, "CARRIED", {"absent": "absent"})
    with pytest.raises(SystemExit):
        script.main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("ids", [["GPU-aa"], ["GPU-aa", "GPU-bb"]], ids=len)
def test_only_the_steps_for_several_gpus_see_several(tmp_path, ids):
    by_name = {s.name: s for s in steps.all_steps(steps.Setting(tmp_path, tmp_path, ids, False))}
    several = [by_name.pop(name) for name in ("multi-gpu", "processes", "exchanges")]
    assert {step.environment["CUDA_VISIBLE_DEVICES"] for step in by_name.values()} == {"GPU-aa"}
    for step in several:
        assert step.why_skipped or step.environment["CUDA_VISIBLE_DEVICES"] == "GPU-aa,GPU-bb"
        assert bool(step.why_skipped) == (len(ids) == 1)


def step_named(name, *setting):
    return next(step for step in steps.all_steps(steps.Setting(*setting)) if step.name == name)


@pytest.mark.parametrize(
    ("name", "some_tests"),
    [
        ("reference", ["test_fp8_experts[", "test_each_kind_of_format["]),
        ("gradients", ["test_the_reference[", "through_fp8[cuda]"]),
    ],
)
def test_jnp_code_is_tested_on_the_gpu(tmp_path, name, some_tests):
    step = step_named(name, tmp_path, tmp_path, ["GPU-aa"], False)
    listing = dataclasses.replace(step, commands=[[*step.commands[0], "--collect-only", "-qq"]])
    chosen = [line for line in run(listing)[name].stdout.splitlines() if "::" in line]
    assert all("cuda" in line for line in chosen)
    assert all(any(test in line for line in chosen) for test in some_tests)


def test_the_benchmark_takes_each_timing_step(tmp_path):
    every = steps.all_steps(steps.Setting(tmp_path, tmp_path, ["GPU-aa"], False))
    calls = [benchmark._parse(list(map(str, s.commands[0][3:]))) for s in every if s.data]
    assert {call.plan is plan.SHORT for call in calls} == {True}
    assert {part for call in calls for part in call.parts} > set(benchmark.PARTS["gpu"])


def test_granite_is_skipped_only_where_no_copy_is_known(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    setting = tmp_path, tmp_path, ["GPU-aa"], False
    assert "--granite" in step_named("granite", *setting).why_skipped
    named = step_named("granite", *setting, tmp_path)
    assert named.why_skipped is None
    assert f"--implementation cuda --max-tokens 12 --model {tmp_path}" in shlex.join(
        named.commands[0]
    )


def test_the_build_installs_where_an_editable_install_looks(tmp_path, monkeypatch):
    folders = [tmp_path / "jax_megamoe", runner.ROOT / "jax_megamoe"]
    package = SimpleNamespace(submodule_search_locations=folders, origin="elsewhere")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: package)
    assert steps._where_modules_live() == tmp_path
    del folders[1]
    with pytest.raises(SystemExit, match="imports jax_megamoe from elsewhere"):
        steps._where_modules_live()


def test_prepare_carries_every_dependency_that_jax_does_not_bring(monkeypatch):
    commands = []
    monkeypatch.setattr("subprocess.call", commands.append)
    script.main(["--prepare"])
    project = tomllib.loads((runner.ROOT / "pyproject.toml").read_text())["project"]
    wanted = {pin for pin in project["dependencies"] if not re.match(r"(jax|numpy)\b", pin)}
    assert wanted < set(commands[0])


def test_every_step_finds_what_the_build_installs_from_wheels(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "CARRIED", {"absent": "absent", "pytest": "pytest"})
    build, *others = steps.all_steps(steps.Setting(tmp_path, tmp_path, ["GPU-a", "GPU-b"], False))
    folder, package = build.commands[0][-2:]
    assert package == "absent"
    assert all(str(folder) in step.environment["PYTHONPATH"] for step in (build, *others))


def test_the_step_with_a_process_for_each_gpu_passes_its_rehearsal(tmp_path):
    assert script.main(["--rehearse", "--out", str(tmp_path), "processes"]) == 0
    assert "2 processes agree" in (tmp_path / "log.txt").read_text()


@pytest.mark.long
def test_the_timing_of_exchanges_passes_its_rehearsal(tmp_path):
    assert script.main(["--rehearse", "--out", str(tmp_path), "exchanges"]) == 0
    (step,) = json.loads((tmp_path / "results.json").read_text())["steps"]
    rows = step["data"][0]["rows"]
    assert {row["Result"] for row in rows} == {"right"}
    assert {"two hops with a workspace", "workspace, placed"} < {row["Contender"] for row in rows}


def test_a_rehearsal_says_so(tmp_path, capsys):
    assert script.main(["--rehearse", "--out", str(tmp_path), "ipc", "memcheck"]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["card"], results["rehearsal"]) == (None, True)
    assert {s["name"]: s["status"] for s in results["steps"]} == {
        "ipc": "passed",
        "memcheck": "skipped",
    }
    assert "REHEARSAL" in capsys.readouterr().out


def test_the_ipc_step_refuses_memory_that_is_not_shared(tmp_path, monkeypatch):
    (tmp_path / "unshared.py").write_text(
        "from hardware.ipc import HostMemory\n"
        "def open_memory(handle=None):\n"
        "    return HostMemory()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert ipc.exchange(__import__("unshared").open_memory) == [
        "the second process does not see the first one's bytes",
        "the first process does not see the second one's bytes",
    ]
