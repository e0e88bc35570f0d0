// A tiny kernel for each of the interpreter's rules, which keeps the rule unless it is `faulty`.
// Each runs as one cluster of two blocks of two warps.
#include <map>

#include "hardware.h"
#include "sm90/stage.h"

namespace {

using namespace megamoe;
using hw::Scope;

struct Shared {
  alignas(128) uint8_t box[16];
  hw::InShared<int> value;
  hw::Barrier barrier;
  alignas(1024) uint8_t operand[8 * hw::kBoxBytes];
};

struct Global {
  alignas(16) int values[4];
  uint32_t flag;
};

struct Toy {
  bool faulty;
  Shared& shared;
  Global* global;
  uint32_t* on_host;

  static bool is_thread(int idx, int block = 0) {
    return hw::block_idx() == block && hw::thread_idx() == idx;
  }

  void init_barrier() {
    if (hw::thread_idx() == 0) hw::init(shared.barrier, 1), hw::fence_barrier_init();
    hw::sync_cluster();
  }

  void start_tma() {
    const hw::TensorMap map = hw::make_tensor_map({global->values, 1, 1, 16, 1, 16});
    hw::arrive_expecting(shared.barrier, 16);
    hw::tma_load(shared.box, map, {}, shared.barrier);
  }

  // From one lane to another through global memory, with `instead` in place of sync_warp.
  void hand_over(void (*instead)()) {
    if (is_thread(0)) hw::store(global->values, 1);
    faulty ? instead() : hw::sync_warp();
    if (is_thread(1)) hw::load(global->values);
  }

  void tensor_map_stride() {
    hw::make_tensor_map({global->values, 1, 2, faulty ? 8u : 16u, 1, 16});
  }
  void tensor_map_base() { hw::make_tensor_map({global->values + faulty, 1, 1, 16, 1, 16}); }

  void shuffle() {
    hand_over([] { hw::shuffle(0, 0); });
  }
  void vote() {
    hand_over([] { hw::all_lanes(true); });
  }
  void election() {
    hand_over([] { hw::elect_one(); });
  }

  void release_by_one_lane() {
    if (is_thread(1)) hw::store(global->values, 1);
    faulty ? void(hw::elect_one()) : hw::sync_warp();
    if (is_thread(0)) hw::add_release<Scope::kGpu>(&global->flag, 1);
    if (!is_thread(0, 1)) return;
    while (!hw::load_acquire<Scope::kGpu>(&global->flag)) hw::pause();
    hw::load(global->values);
  }

  void shared_write() {
    if (is_thread(0)) hw::store<int>(global->values, shared.value);
    faulty ? void(hw::elect_one()) : hw::sync_warp();
    if (is_thread(1)) shared.value = 1;
  }

  void shared_increment() {
    if (hw::thread_idx() > 0) hw::increment_shared(&shared.value);
    faulty ? hw::sync_warp() : hw::sync_block();
    if (is_thread(0)) hw::store<int>(global->values, shared.value);
  }

  void staged_write() {
    auto* piece = reinterpret_cast<hw::Bytes16*>(shared.box);
    if (is_thread(0)) hw::store_staged(piece, {});
    faulty ? void(hw::elect_one()) : hw::sync_warp();
    if (is_thread(1)) hw::load_staged(piece);
  }

  void tma_over_staged() {
    init_barrier();
    if (!is_thread(0)) return;
    hw::store_staged(reinterpret_cast<hw::Bytes16*>(shared.box), {});
    if (!faulty) hw::fence_proxy_shared();
    start_tma();
    hw::wait(shared.barrier, 0);
  }

  void tma_of_stored() {
    init_barrier();
    if (!is_thread(0)) return;
    hw::store(global->values, 1);
    if (!faulty) hw::fence_proxy_global();
    start_tma();
    hw::wait(shared.barrier, 0);
  }

  void past_the_end() { hw::load(reinterpret_cast<int*>(global + 1) - !faulty); }

  void misaligned_load() {
    hw::load(reinterpret_cast<hw::Vector<int, 2>*>(global->values + faulty));
  }

  void constant_load() { faulty ? hw::load_constant(global->values) : hw::load(global->values); }

  void flag_after_store() {
    if (is_thread(0)) hw::store(&global->flag, 0u);
    faulty ? void(hw::elect_one()) : hw::sync_warp();
    if (is_thread(1)) hw::add_relaxed(&global->flag, 1);
  }

  void missed_barrier() {
    if (!faulty || hw::warp_idx() == 0) hw::sync_block();
  }

  void unknown_operand() {
    float product[4];
    const uint32_t a[4] = {};
    const uint64_t b = BoxDescriptor(shared.operand).slice(0);
    hw::wgmma_fence();
    faulty ? hw::wgmma_from_registers<Dtype::kU8>(product, a, b, false)
           : hw::wgmma_from_registers<Dtype::kE4m3>(product, a, b, false);
    hw::wgmma_commit();
    hw::wgmma_wait<0>();
  }

  void unordered_init() {
    if (is_thread(0)) hw::init(shared.barrier, 1);
    faulty ? void(hw::elect_one()) : hw::sync_warp();
    if (is_thread(1)) hw::arrive(shared.barrier);
  }

  void unfenced_init() {
    if (!is_thread(0)) return;
    hw::init(shared.barrier, 1);
    if (!faulty) hw::fence_barrier_init();
    start_tma();
    hw::wait(shared.barrier, 0);
  }

  void init_in_another_block() {
    if (is_thread(0)) {
      hw::init(shared.barrier, 1), hw::fence_barrier_init();
      hw::add_release<Scope::kGpu>(&global->flag, 1);
    }
    while (!hw::load_acquire<Scope::kGpu>(&global->flag)) hw::pause();
    if (!faulty) hw::sync_cluster();
    if (is_thread(0, 1)) hw::arrive_in(shared.barrier, 0);
    if (is_thread(0)) hw::wait(shared.barrier, 0);
  }

  void lapped_barrier() {
    init_barrier();
    if (!is_thread(0)) return;
    hw::arrive(shared.barrier);
    if (!faulty) hw::wait(shared.barrier, 0);
    hw::arrive(shared.barrier);
  }

  void exit_during_copy() {
    if (!is_thread(0)) return;
    hw::copy_async<4>(&shared.value, global->values);
    if (!faulty) hw::wait_for_copies();
  }

  void exit_during_tma() {
    init_barrier();
    if (!is_thread(0)) return;
    start_tma();
    if (!faulty) hw::wait(shared.barrier, 0);
  }

  // The relaxed counter makes the arrival come in time, and orders nothing.
  void exit_before_arrival() {
    init_barrier();
    if (is_thread(0, 1)) hw::arrive_in(shared.barrier, 0), hw::add_relaxed(&global->flag, 1);
    while (!hw::load_acquire<Scope::kGpu>(&global->flag)) hw::pause();
    if (!faulty) hw::sync_cluster();
  }

  void start_wgmma(float (&product)[4], const uint32_t (&a)[4]) {
    hw::wgmma_fence();
    hw::wgmma_from_registers<Dtype::kBf16>(product, a, BoxDescriptor(shared.operand).slice(0),
                                           false);
    hw::wgmma_commit();
  }

  void wgmma_over_staged() {
    float product[4];
    const uint32_t a[4] = {};
    if (is_thread(0)) hw::store_staged(reinterpret_cast<hw::Bytes16*>(shared.operand) + 1, {});
    if (!faulty) hw::fence_proxy_shared();
    hw::sync_warp();
    if (hw::warp_idx() == 0) start_wgmma(product, a);
    hw::wgmma_wait<0>();
  }

  void fence_before_a_copy_lands() {
    float product[4];
    const uint32_t a[4] = {};
    auto* piece = reinterpret_cast<hw::Bytes16*>(shared.operand) + 1;
    if (is_thread(0)) hw::copy_staged(piece, global->values, true);
    hw::fence_proxy_shared();
    hw::wait_for_copies();
    if (!faulty) hw::fence_proxy_shared();
    hw::sync_warp();
    if (hw::warp_idx() == 0) start_wgmma(product, a);
    hw::wgmma_wait<0>();
  }

  void fence_by_another_warp() {
    float product[4];
    const uint32_t a[4] = {};
    if (is_thread(0)) {
      hw::store_staged(reinterpret_cast<hw::Bytes16*>(shared.operand), {});
      hw::fence_proxy_shared();
      faulty ? void(hw::add_relaxed(&global->flag, 1))
             : hw::add_release<Scope::kGpu>(&global->flag, 1);
    }
    while (!hw::load_acquire<Scope::kGpu>(&global->flag)) hw::pause();
    if (hw::warp_idx() == 1) start_wgmma(product, a);
    hw::wgmma_wait<0>();
  }

  void exit_during_wgmma() {
    float product[4];
    const uint32_t a[4] = {};
    start_wgmma(product, a);
    faulty ? hw::wgmma_wait<1>() : hw::wgmma_wait<0>();
  }

  void registers_in_flight() {
    float product[4];
    uint32_t a[4] = {};
    start_wgmma(product, a);
    if (!faulty) hw::wgmma_wait<0>();
    if (is_thread(5)) a[3] = 1;
    hw::wgmma_wait<0>();
  }

  void spin_on_flag() {
    if (is_thread(0) && !faulty) hw::add_release<Scope::kGpu>(&global->flag, 1);
    while (is_thread(0, 1) && !hw::load_acquire<Scope::kGpu>(&global->flag)) {
    }
  }

  void spin_on_shared() {
    if (is_thread(0)) shared.value = faulty;
    while (is_thread(0) && shared.value) {
    }
  }

  void flag_for_host() {
    if (!is_thread(0)) return;
    faulty ? hw::store_release<Scope::kGpu>(on_host, 1u)
           : hw::store_release<Scope::kSystem>(on_host, 1u);
  }
};

const std::map<std::string, void (Toy::*)()> kToys = {
    {"shuffle", &Toy::shuffle},
    {"vote", &Toy::vote},
    {"election", &Toy::election},
    {"release_by_one_lane", &Toy::release_by_one_lane},
    {"shared_write", &Toy::shared_write},
    {"shared_increment", &Toy::shared_increment},
    {"staged_write", &Toy::staged_write},
    {"tma_over_staged", &Toy::tma_over_staged},
    {"tma_of_stored", &Toy::tma_of_stored},
    {"past_the_end", &Toy::past_the_end},
    {"misaligned_load", &Toy::misaligned_load},
    {"constant_load", &Toy::constant_load},
    {"flag_after_store", &Toy::flag_after_store},
    {"wgmma_over_staged", &Toy::wgmma_over_staged},
    {"fence_before_a_copy_lands", &Toy::fence_before_a_copy_lands},
    {"fence_by_another_warp", &Toy::fence_by_another_warp},
    {"missed_barrier", &Toy::missed_barrier},
    {"unknown_operand", &Toy::unknown_operand},
    {"unordered_init", &Toy::unordered_init},
    {"unfenced_init", &Toy::unfenced_init},
    {"init_in_another_block", &Toy::init_in_another_block},
    {"lapped_barrier", &Toy::lapped_barrier},
    {"exit_during_copy", &Toy::exit_during_copy},
    {"exit_during_tma", &Toy::exit_during_tma},
    {"exit_before_arrival", &Toy::exit_before_arrival},
    {"exit_during_wgmma", &Toy::exit_during_wgmma},
    {"registers_in_flight", &Toy::registers_in_flight},
    {"spin_on_flag", &Toy::spin_on_flag},
    {"spin_on_shared", &Toy::spin_on_shared},
    {"flag_for_host", &Toy::flag_for_host},
    {"tensor_map_stride", &Toy::tensor_map_stride},
    {"tensor_map_base", &Toy::tensor_map_base},
};

void launch(void (Toy::*kernel)(), bool faulty, uint32_t seed) {
  using hw::Region;
  Global global = {};
  uint32_t on_host = 0;
  const auto run = [&](uint8_t* shared) {
    (Toy{faulty, *reinterpret_cast<Shared*>(shared), &global, &on_host}.*kernel)();
  };
  hw::Streams streams;
  hw::Stream& stream = streams[0] = {{.seed = seed}};
  stream.regions.emplace_back("global memory", &global, sizeof(global), Region::kWritable);
  stream.regions.emplace_back("host memory", &on_host, sizeof(on_host), Region::kOnHost);
  stream.launches.push_back(
      {.blocks = 2, .threads = 64, .cluster_size = 2, .shared_bytes = sizeof(Shared), .run = run});
  hw::History history;
  hw::run_streams(streams, history);
}

}  // namespace

// What the interpreter objects to, or "".
extern "C" const char* objection(const char* toy, bool faulty, uint32_t seed) {
  static std::string message;
  try {
    launch(kToys.at(toy), faulty, seed);
    return "";
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}
