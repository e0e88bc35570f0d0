"""Two processes under jax.distributed, on loopback. two_processes.py is what each runs."""

import json
import pathlib

import pytest
from processes.jobs import outcomes_of


@pytest.fixture(scope="module")
def whole_reports():
    outcomes = outcomes_of([pathlib.Path(__file__).with_name("two_processes.py")], 2, devices=2)
    assert [outcome.status for outcome in outcomes] == [0, 0], outcomes
    return [json.loads(outcome.stdout.splitlines()[-1]) for outcome in outcomes]


@pytest.fixture
def reports(whole_reports):
    return [report["across processes"] for report in whole_reports]


@pytest.fixture
def hosts(whole_reports):
    return [report["within hosts"] for report in whole_reports]


@pytest.mark.parametrize(
    "call", ["sharded", "replicated", "reference", "with a workspace", "large chunks"]
)
def test_the_collectives_path_is_right(reports, call):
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


def test_peers_within_a_host_map_no_memory_of_another(hosts):
    for index, report in enumerate(hosts):
        own = [f"memory {index}.0", f"memory {index}.1"]
        assert report["tables"] == {"0": own, "1": own}


def test_the_kernel_takes_the_hop_within_each_process(hosts):
    assert [report["verdict"] for report in hosts] == ["right", "right"]


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("hosts", "needs its ranks on one host"),
        ("sizes", "asked for another workspace"),
        ("memory", "no room"),
    ],
)
def test_trouble_in_either_process_is_raised_and_cleaned_up_in_both(
    reports, hosts, trouble, message
):
    for report in reports + hosts:
        assert message in report[trouble]["error"]
        assert report[trouble]["released"] == ["disconnect", "free"]
