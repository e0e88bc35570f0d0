"""The interpreter notices the loss of any wait, barrier, fence, order or scope in the kernels.

Each is taken away in turn. Where every case still comes out right, add a case that needs it to
cases.py, delete it from the kernel, or give the reason to keep it here.
"""

import pytest
from interpreter import planting, sites
from interpreter.cases import CASES

RELEASE = "hw::store_release<hw::Scope::kSystem>"
NO_DATA = "A failure hands on no data, but the hardware layer has no relaxed load or store."

SURVIVORS = {
    f"give_up: {RELEASE}(&peers.header(peer)->failure, failure) relaxed": NO_DATA,
    "failure_so_far: hw::load_acquire<hw::Scope::kSystem>(&peers.header(peers.rank)->failure)"
    " relaxed": NO_DATA,
    f"exchange_arrivals: {RELEASE}(peers.status, failure) relaxed": NO_DATA,
    f"matmul::Reducer::wait_for_flags: {RELEASE}(peers.status, failure_so_far(peers))"
    " relaxed": NO_DATA,
    "meet_ranks: hw::load_acquire<hw::Scope::kGpu>(&meeting->verdict) relaxed": (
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
        assert outcomes[fault] == planting.RIGHT
    else:
        assert outcomes[fault] not in (planting.RIGHT, planting.NOT_REACHED)
