"""Two processes under jax.distributed, on loopback. two_processes.py is what each runs."""

import json
import os
import pathlib
import socket
import sys

import pytest
from support.children import run_two


@pytest.fixture(scope="module")
def reports():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = pathlib.Path(__file__).with_name("two_processes.py")
    commands = ([script, port, index] for index in range(2))
    outputs = run_two(*commands, PYTHONPATH=os.pathsep.join(sys.path))
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.parametrize("call", ["sharded", "replicated", "reference", "with a workspace"])
def test_the_collectives_path_matches_the_oracle(reports, call):
    assert [report["verdicts"][call] for report in reports] == ["right", "right"]


def test_processes_agree_on_a_new_id(reports):
    assert reports[0]["id"] == reports[1]["id"]


def test_the_interpreter_says_that_it_cannot_span_processes(reports):
    assert all("nor in one process" in report["interpret"] for report in reports)


def test_each_rank_gets_its_own_process_by_address_and_the_other_by_handle(reports):
    assert reports[0]["tables"] == {
        "0": ["memory 0.0", "memory 0.1", "mapped memory 1.0", "mapped memory 1.1"],
        "1": ["memory 0.0", "memory 0.1", "mapped memory 1.0", "mapped memory 1.1"],
    }
    assert reports[1]["tables"] == {
        "2": ["mapped memory 0.0", "mapped memory 0.1", "memory 1.0", "memory 1.1"],
        "3": ["mapped memory 0.0", "mapped memory 0.1", "memory 1.0", "memory 1.1"],
    }


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("hosts", "needs its ranks on one host"),
        ("sizes", "asked for another workspace"),
        ("memory", "no room"),
    ],
)
def test_trouble_in_either_process_is_raised_and_cleaned_up_in_both(reports, trouble, message):
    for report in reports:
        assert message in report[trouble]["error"]
        assert report[trouble]["released"] == ["disconnect", "free"]
