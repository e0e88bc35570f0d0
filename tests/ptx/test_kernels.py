"""On the executor, and behind the real launch code, the kernels' PTX gives float64's results."""

import re
import subprocess

import pytest
from ptx import building

from benchmarks import sass

pytestmark = building.needs_kept_build


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return building.link(tmp_path_factory.mktemp("ptx") / "cases")


@pytest.fixture(scope="module")
def outcome(program):
    return building.run(program)


def compiled_kernels():
    """Those of the module, but for the twins that run virtual ranks."""
    reports = "".join(path.read_text() for path in building.KEPT.glob("*.txt"))
    names = re.findall(r"Compiling entry function '(\w+)'", reports)
    assert len(names) == len(sass.resources(building.MODULE)), "the reports are incomplete"
    demangled = subprocess.check_output(["c++filt", *names], text=True).splitlines()
    pairs = zip(names, demangled, strict=True)
    return {name: text for name, text in pairs if not re.search(r"RankParams<.*, [2-9]>\)", text)}


def test_the_executor_runs_cutlass_gemms_right(outcome):
    assert [line for line in outcome.wrong if line.startswith("cutlass")] == []
    assert sum(line.startswith("cutlass") for line in outcome.right) == 6


def test_every_case_is_right(outcome):
    assert not outcome.wrong, "\n".join(outcome.wrong)
    assert {"driver", "matmul", "moe", "ragged"} <= {line.split()[0] for line in outcome.right}


def test_every_kernel_has_cases(outcome):
    kernels = compiled_kernels()
    assert kernels
    missed = [text for name, text in kernels.items() if name not in outcome.idle_wgmmas]
    assert not missed, "add cases to tests/ptx/cases for:\n" + "\n".join(missed)


def test_every_wgmma_has_a_case(outcome):
    idle = {text: outcome.idle_wgmmas.get(name) for name, text in compiled_kernels().items()}
    assert {text: sorted(places) for text, places in idle.items() if places} == {}


def assert_is_the_modules_source(ptx, folder):
    nvcc, *options = building.nvcc_command()
    subprocess.run([nvcc, *options, "--cubin", ptx, "-o", folder / "again.cubin"], check=True)
    again, built = sass.disassemble(folder / "again.cubin"), sass.disassemble(building.MODULE)
    assert again
    assert [name for name, code in again.items() if code != built[name]] == []


def test_kept_ptx_assembles_to_the_modules_machine_code(tmp_path):
    smallest = min(building.kept_ptx(), key=lambda path: path.stat().st_size)
    assert_is_the_modules_source(smallest, tmp_path)


@pytest.mark.long
def test_all_kept_ptx_assembles_to_the_modules_machine_code(tmp_path_factory):
    for ptx in building.kept_ptx():
        assert_is_the_modules_source(ptx, tmp_path_factory.mktemp("again"))


@pytest.mark.long
def test_other_data_and_timing_on_the_sms_of_an_h100(program):
    outcome = building.run(program, SEED=1, SMS=132)
    assert outcome.right
    assert not outcome.wrong, "\n".join(outcome.wrong)
