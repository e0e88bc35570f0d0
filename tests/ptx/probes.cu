// A kernel around each wrapper that orders memory or waits, for test_orderings.py to read. Its name
// is the wrapper's, and then after two underscores what else sets it apart.
#include "hardware.h"

namespace hw = megamoe::hw;

#define PROBE(name, ...)                                                                 \
  extern "C" __global__ void name(uint32_t* word, uint64_t* wide, uint32_t value,        \
                                  const __grid_constant__ hw::TensorMap map) {           \
    extern __shared__ hw::Bytes16 shared[];                                              \
    [[maybe_unused]] hw::Barrier& barrier = *reinterpret_cast<hw::Barrier*>(shared + 1); \
    __VA_ARGS__;                                                                         \
  }

// A load whose result is not used might be dropped.
template <class T>
DEVICE void use(T value) {
  asm volatile("" ::"l"(uint64_t(value)));
}

constexpr hw::Scope kGpu = hw::Scope::kGpu, kSystem = hw::Scope::kSystem;

PROBE(sync_warp, hw::sync_warp())
PROBE(sync_block, hw::sync_block())
PROBE(sync_threads, hw::sync_threads(1, 128))
PROBE(sync_cluster, hw::sync_cluster())
PROBE(sync_grid, hw::sync_grid())

PROBE(init, hw::init(barrier, value))
PROBE(fence_barrier_init, hw::fence_barrier_init())
PROBE(arrive, hw::arrive(barrier))
PROBE(arrive_in, hw::arrive_in(barrier, value))
PROBE(arrive_expecting, hw::arrive_expecting(barrier, value))
PROBE(wait, hw::wait(barrier, value))

PROBE(tma_load, hw::tma_load(shared, map, {}, barrier))
PROBE(tma_multicast, hw::tma_multicast(shared, map, {}, barrier, value))
PROBE(copy_async, hw::copy_async<4>(shared, word))
PROBE(copy_staged, hw::copy_staged(reinterpret_cast<hw::Bytes16*>(shared), word, value))
PROBE(arrive_after_copies, hw::arrive_after_copies(barrier))
PROBE(wait_for_copies, hw::wait_for_copies())
PROBE(fence_proxy_global, hw::fence_proxy_global())
PROBE(fence_proxy_shared, hw::fence_proxy_shared())

PROBE(wgmma_fence, hw::wgmma_fence())
PROBE(wgmma_commit, hw::wgmma_commit())
PROBE(wgmma_wait, hw::wgmma_wait<1>())

PROBE(load, use(hw::load(word)))
PROBE(store, hw::store(word, value))
PROBE(load_acquire__gpu, use(hw::load_acquire<kGpu>(word)))
PROBE(load_acquire__system, use(hw::load_acquire<kSystem>(word)))
PROBE(load_acquire__gpu_wide, use(hw::load_acquire<kGpu>(wide)))
PROBE(load_acquire__system_wide, use(hw::load_acquire<kSystem>(wide)))
PROBE(store_release__gpu, hw::store_release<kGpu>(word, value))
PROBE(store_release__system, hw::store_release<kSystem>(word, value))
PROBE(store_release__gpu_wide, hw::store_release<kGpu, uint64_t>(wide, value))
PROBE(store_release__system_wide, hw::store_release<kSystem, uint64_t>(wide, value))
PROBE(add_release__gpu, hw::add_release<kGpu>(word, value))
PROBE(add_release__system, hw::add_release<kSystem>(word, value))
PROBE(add_acquire_release__gpu, use(hw::add_acquire_release<kGpu>(word, value)))
PROBE(add_acquire_release__system, use(hw::add_acquire_release<kSystem>(word, value)))
PROBE(add_relaxed, use(hw::add_relaxed(word, value)))
PROBE(increment_shared, use(hw::increment_shared(reinterpret_cast<int*>(shared))))
