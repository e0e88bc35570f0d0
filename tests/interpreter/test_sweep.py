"""The interpreter notices the loss of any wait, barrier, fence, order or scope in the kernels.

Each is taken away in turn. Where every case still comes out right, add a case that needs it to
cases.py, delete it from the kernel, or give the reason to keep it here.
"""

import re

import pytest
from interpreter import planting, sites
from interpreter.cases import CASES

RELEASE = "hw::store_release<hw::Scope::kSystem>"
NO_DATA = "A failure hands on no data, but the hardware layer has no relaxed load or store."

SURVIVORS = {
    f"give_up: {RELEASE}(&peers.header(peer)->failure, failure) with no release": NO_DATA,
    "failure_so_far: hw::load_acquire<hw::Scope::kSystem>(&peers.header(peers.rank)->failure)"
    " with no acquire": NO_DATA,
    f"exchange_arrivals: {RELEASE}(peers.status, failure) with no release": NO_DATA,
    f"matmul::Reducer::wait_for_flags: {RELEASE}(peers.status, failure_so_far(peers))"
    " with no release": NO_DATA,
    "meet_ranks: hw::load_acquire<hw::Scope::kGpu>(&meeting->verdict) with no acquire": (
        "The first warp has acquired the verdict for its team. This only fetches the value."
    ),
    "meet_ranks: hw::add_acquire_release<hw::Scope::kSystem>(&meeting->blocks_arrived, 1)"
    " narrowed": (
        "In PTX's model the last block's release passes on every block's stores. This scope has "
        "each block flush its own stores to peers, rather than lean on that."
    ),
    "matmul::Kernel::announce_tiles: hw::sync_warp() dropped": (
        "It orders nothing. It keeps 31 lanes from polling for a verdict that lane 0 of the same "
        "warp has yet to write."
    ),
}

SOURCES = planting.sources(planting.kernels())
TEXTS, FAULTS = sites.plant(SOURCES)


def test_no_kernel_source_is_left_out():
    hardware_layers = {path.parent for path in planting.FFI.rglob("hardware.h")}
    files = [path for path in planting.FFI.rglob("*.*") if path.suffix in (".h", ".cu", ".cuh")]
    device_code = {path for path in files if "DEVICE " in path.read_text()}
    assert {path.parent for path in device_code - set(SOURCES)} <= hardware_layers


def test_no_instruction_that_synchronises_is_left_out():
    layer = (planting.FFI / "sm90/cuda/instructions.h").read_text()
    functions = re.findall(r"^DEVICE [^(]*?(\w+)\((.*?)(?=^DEVICE |\Z)", layer, re.M | re.S)
    ptx = re.compile(r"__sync|bar\.sync|arrive|wait|fence|membar|commit|acq|release")
    found = {name for name, body in functions if ptx.search(re.sub("//.*", "", body))}
    # `pin` binds only the compiler, so the interpreter has nothing to see.
    assert {name for name in found if not sites.is_swept(name)} == {"pin"}


def test_no_scope_is_named_where_it_cannot_be_narrowed():
    code = "\n".join(map(sites.code_of, TEXTS.values()))
    assert not re.findall(r".*Scope::k(?:System|Gpu).*", re.sub(r"weakened::\w+<.*?>", "", code))


def test_every_survivor_is_still_in_the_source():
    assert set(SURVIVORS) <= set(FAULTS)


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """Only of the faults whose tests are selected, so that `-k` saves time."""
    tests = [test for test in request.session.items if test.path == request.path]
    selected = {test.callspec.params["fault"] for test in tests if "fault" in test.fixturenames}
    library = planting.build(tmp_path_factory.mktemp("sweep"), planting.kernels(), TEXTS)
    cases = {fault: list(CASES) if fault in selected else [] for fault in FAULTS}
    return planting.outcomes(library, cases)


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_caught_or_has_a_reason(outcomes, fault):
    if fault in SURVIVORS:
        assert outcomes[fault] == planting.RIGHT, "it needs no place in SURVIVORS any more"
    else:
        assert outcomes[fault] not in (planting.RIGHT, planting.NOT_REACHED)
