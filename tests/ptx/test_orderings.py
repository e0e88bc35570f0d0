"""Each wrapper in the hardware layer compiles to its fences, scopes, acquires and releases.

The interpreter replaces the wrappers, and the executor's memory is sequentially consistent. So
nothing else notices when one of them loses an ordering.
"""

import re

import pytest
from ptx import building

pytestmark = building.needs_kept_build

HEADER = "sm90/cuda/instructions.h"
TMA = "cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"

# The PTX ISA's defaults: an arrival releases and a wait acquires, on an mbarrier within the block,
# and on the cluster's barrier within the cluster. An atomic is relaxed, within the GPU.
ORDERINGS = {
    "sync_warp": ["bar.warp.sync"],
    "sync_block": ["bar.sync"],
    "sync_threads": ["bar.sync"],
    "sync_cluster": ["bar.warp.sync", "barrier.cluster.arrive", "barrier.cluster.wait"],
    "sync_grid": ["barrier.sync", "atom.add.release.gpu.u32", "ld.acquire.gpu.u32", "barrier.sync"],
    "init": ["mbarrier.init.shared.b64"],
    "fence_barrier_init": ["fence.mbarrier_init.release.cluster", "fence.proxy.async.shared::cta"],
    "arrive": ["mbarrier.arrive.shared.b64"],
    "arrive_in": ["mbarrier.arrive.shared::cluster.b64"],
    "arrive_expecting": ["mbarrier.arrive.expect_tx.release.cta.shared::cta.b64"],
    "wait": ["mbarrier.try_wait.parity.shared::cta.b64"],
    "tma_load": [TMA],
    "tma_multicast": [f"{TMA}.multicast::cluster"],
    "copy_async": ["cp.async.ca.shared.global"],
    "copy_staged": ["cp.async.cg.shared.global"],
    "arrive_after_copies": ["cp.async.mbarrier.arrive.noinc.shared.b64"],
    "wait_for_copies": ["cp.async.wait_all"],
    "fence_proxy_global": ["fence.proxy.async.global"],
    "fence_proxy_shared": ["fence.proxy.async.shared::cta"],
    "wgmma_fence": ["wgmma.fence.sync.aligned"],
    "wgmma_commit": ["wgmma.commit_group.sync.aligned"],
    "wgmma_wait": ["wgmma.wait_group.sync.aligned"],
    "load": ["ld.global.u32"],  # Not .nc, which no acquire would order.
    "store": ["st.global.u32"],
    "load_acquire__gpu": ["ld.acquire.gpu.global.u32"],
    "load_acquire__system": ["ld.acquire.sys.global.u32"],
    "load_acquire__gpu_wide": ["ld.acquire.gpu.global.u64"],
    "load_acquire__system_wide": ["ld.acquire.sys.global.u64"],
    "store_release__gpu": ["st.release.gpu.global.u32"],
    "store_release__system": ["st.release.sys.global.u32"],
    "store_release__gpu_wide": ["st.release.gpu.global.u64"],
    "store_release__system_wide": ["st.release.sys.global.u64"],
    "add_release__gpu": ["red.release.gpu.global.add.u32"],
    "add_release__system": ["red.release.sys.global.add.u32"],
    "add_acquire_release__gpu": ["atom.acq_rel.gpu.global.add.u32"],
    "add_acquire_release__system": ["atom.acq_rel.sys.global.add.u32"],
    "add_relaxed": ["atom.global.add.u32"],
    "increment_shared": ["atom.shared.add.u32"],
}
PROBED = {probe.split("__")[0] for probe in ORDERINGS}

# The header's other wrappers, up to its arithmetic. No kernel relies on one to order memory.
ORDER_NOTHING = {
    *("bit_cast", "thread_idx", "lane_idx", "block_idx", "block_count", "warp_idx"),
    *("shuffle", "elect_one", "all_lanes", "from_here_on", "pin", "pause", "now_ns", "trap"),
    *("grow_registers", "shrink_registers", "shared_address", "global_address"),
    *("tma_prefetch", "prefetch", "load_staged", "store_staged", "load_constant"),
    *("wgmma", "wgmma_from_registers", "warp_mma"),
}

_ACCESS = re.compile(
    r"(?:^|[;{])\s*(?:@\S+\s+)?((?:bar|barrier|mbarrier|membar|fence|cp|wgmma|atom|red|st|ld)"
    r"\.(?!param)[\w.:]+)",
    re.MULTILINE,
)


def compiled_orderings(folder, ffi=building.FFI):
    """The instructions of each probe that touch memory or wait."""
    ptx = building.compile_to_ptx(building.HERE / "probes.cu", folder / "probes.ptx", ffi)
    _, *parts = re.split(r"\.entry (\w+)", re.sub(r"//.*", "", ptx.read_text()))
    return dict(zip(parts[::2], map(_ACCESS.findall, parts[1::2]), strict=True))


def sources_of_wrappers():
    text = (building.FFI / HEADER).read_text().split("\n// Arithmetic\n")[0]
    _, *parts = re.split(r"\n(?:\[\[noreturn\]\] )?DEVICE [^(]*?(\w+)\(", text)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def test_wrappers_keep_their_orderings(tmp_path):
    assert compiled_orderings(tmp_path) == ORDERINGS


def test_every_wrapper_has_a_probe_or_orders_nothing():
    assert sources_of_wrappers().keys() == PROBED | ORDER_NOTHING


def test_the_compiler_may_move_no_access_across_a_wrappers_own_ptx():
    """A probe cannot show this, since the compiler is free not to move one."""
    text = "".join(source for name, source in sources_of_wrappers().items() if name in PROBED)
    statements = re.findall(
        r"\basm\b.*?\);", re.sub(r'"(?!memory")[^"]*"|("memory")', r"\1", text), re.S
    )
    assert statements
    assert [s for s in statements if not re.fullmatch(r'asm volatile.*"memory"\);', s, re.S)] == []


SYSTEM_PROBES = [probe for probe in ORDERINGS if "__system" in probe]
LOSSES = {
    "fences and semantics": {
        ("ptx::fence_proxy_async(ptx::space_global);", ""): ["fence_proxy_global"],
        ("ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);", ""): [
            "fence_barrier_init"
        ],
        ("barrier_cluster_arrive()", "barrier_cluster_arrive(ptx::sem_relaxed)"): ["sync_cluster"],
        ('"ld.acquire", ".global.u64', '"ld.relaxed", ".global.u64'): [
            "load_acquire__gpu_wide",
            "load_acquire__system_wide",
        ],
        ('"red.release"', '"red.relaxed"'): ["add_release__gpu", "add_release__system"],
        ('"atom.acq_rel"', '"atom.release"'): [
            "add_acquire_release__gpu",
            "add_acquire_release__system",
        ],
    },
    "the system scope": {('prefix ".sys"', 'prefix ".gpu"'): SYSTEM_PROBES},
}


@pytest.mark.parametrize("kind", LOSSES)
def test_a_lost_ordering_shows_in_its_own_probes(kind, tmp_path):
    ffi = building.copy_with(tmp_path, HEADER, dict(LOSSES[kind].keys()))
    compiled = compiled_orderings(tmp_path, ffi)
    changed = {probe for probe in ORDERINGS if compiled[probe] != ORDERINGS[probe]}
    assert changed == {probe for probes in LOSSES[kind].values() for probe in probes}
