"""A kernel that breaks a rule fails on every schedule, and passes once it is mended."""

import ctypes
import re

import pytest
from interpreter import planting

SEEDS = range(16)

# The kernels are in rules.cc.
SYMPTOMS = {
    "shuffle": "lane 1: race: it reads global memory at byte 0 .* write by .* lane 0",
    "vote": "lane 1: race: it reads global memory at byte 0",
    "election": "lane 1: race: it reads global memory at byte 0",
    "release_by_one_lane": "block 1 .* race: it reads .* write by .* lane 1",
    "shared_write": "lane 1: race: it writes shared memory at byte 16 .* read by .* lane 0",
    "shared_increment": "race: it (reads|writes) shared memory at byte 16",
    "staged_write": "lane 1: race: it reads shared memory at byte 0 .* write by .* lane 0",
    "tma_over_staged": "TMA touches shared byte 0 with no proxy fence",
    "tma_of_stored": "TMA reads global memory at byte 0 with no proxy fence",
    "past_the_end": "accesses 4 bytes out of bounds",
    "misaligned_load": "misaligned access of 8 bytes",
    "constant_load": "reads global memory through the non-coherent cache",
    "flag_after_store": "lane 1: race: it reads global memory at byte 16 .* write by .* lane 0",
    "wgmma_over_staged": "wgmma touches shared byte 1040 with no proxy fence",
    "fence_before_a_copy_lands": "wgmma touches shared byte 1040 with no proxy fence",
    "fence_by_another_warp": "race: wgmma touches shared byte 1024 .* after the proxy fence by",
    "missed_barrier": "deadlock:\n  rank 0 block 0 warp 0 waits for bar.sync",
    "unknown_operand": "no instruction takes uint8",
    "unordered_init": "mbarrier .* nothing to order that after its init",
    "unfenced_init": "TMA uses the mbarrier .* no fence_barrier_init",
    "init_in_another_block": "no cluster barrier since its init",
    "lapped_barrier": "nothing to order that after a wait for its last phase",
    "exit_during_copy": "exits with no wait_for_copies",
    "exit_during_tma": "last of its block to exit.* copy",
    "exit_before_arrival": "last of its block to exit.* arrival by rank 0 block 1",
    "exit_during_wgmma": "exits with a wgmma in flight",
    "registers_in_flight": "block 0 warp 0 .* changed the registers of a wgmma in flight",
    "spin_on_flag": "spins: it keeps using flags",
    "spin_on_shared": "spins: it keeps reading shared memory",
    "flag_for_host": "host memory .* without the system scope",
    "tensor_map_stride": "a tensor map has a stride of 8",
    "tensor_map_base": "a tensor map's base must be a multiple of 16",
}


@pytest.fixture(scope="module")
def objection(tmp_path_factory):
    library = tmp_path_factory.mktemp("rules") / "rules.so"
    planting.compile_for_interpreter([planting.HERE / "rules.cc"], library)
    function = ctypes.CDLL(str(library)).objection
    function.argtypes = ctypes.c_char_p, ctypes.c_bool, ctypes.c_uint32
    function.restype = ctypes.c_char_p
    return lambda kernel, faulty, seed: function(kernel.encode(), faulty, seed).decode()


@pytest.mark.parametrize("kernel", SYMPTOMS)
def test_the_faulty_kernel_fails(objection, kernel):
    for seed in SEEDS:
        assert re.search(SYMPTOMS[kernel], objection(kernel, True, seed)), seed


@pytest.mark.parametrize("kernel", SYMPTOMS)
def test_the_mended_kernel_passes(objection, kernel):
    for seed in SEEDS:
        assert objection(kernel, False, seed) == "", seed
