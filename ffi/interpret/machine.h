// The interpreted GPUs: every CUDA thread is a fiber, and a seeded scheduler interleaves warps,
// blocks, ranks and the completions of asynchronous instructions.
#pragma once

#include <array>
#include <deque>
#include <span>
#include <utility>

#include "common/arithmetic.h"
#include "interpret/fiber.h"
#include "interpret/hardware.h"

namespace megamoe::hw {

// Ends the whole run. The machine adds which thread failed.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Parts... message) {
  throw std::runtime_error(concat(message...));
}

struct Thread;
struct Block;
struct Rank;

using WaitList = std::vector<Thread*>;

// A barrier of any kind: who waits, and what those who arrived had seen.
struct Gate {
  WaitList waiting;
  Clock arriving, released;
  uint64_t phase = 0;
  int arrivals = 0;

  void complete_phase();
};

struct Mbarrier : Gate {
  uint32_t offset = 0;
  int count = 0;
  int64_t pending_bytes = 0;
  std::vector<Moment> arriving_moments;  // They join `arriving` together, which is faster.

  Moment init = {};
  std::optional<Moment> init_fence;

  uint64_t phases_awaited = 0;
  std::vector<Moment> waits;  // Those that saw the last of these phases complete.

  // What the block must outlast: TMA's bytes, and the last arrival of each thread of other blocks.
  struct Visit {
    Moment moment;
    uint64_t phase;
  };
  uint64_t phases_with_tma = 0;
  std::map<uint32_t, Visit> visits;
};

// TMA and wgmma reach shared memory in pieces of this many bytes.
inline constexpr int kPiece = 16;
// Where the 128-byte swizzle puts a shared-memory address.
uint32_t swizzle_128(uint32_t address);

// One wgmma of one warp. It can run once all 32 lanes have issued it.
struct Wgmma {
  WgmmaShape shape;
  Observer issuer;  // The first lane to issue it.
  std::array<void*, kWarpSize> accumulators = {};
  std::array<const uint32_t*, kWarpSize> a_registers = {};  // Null for A in shared memory.
  uint32_t a_as_issued[kWarpSize][4] = {};
  int lanes = 0, group = 0;
  std::unique_ptr<float[]> product = {};  // Once it has read its operands; null if it is NaN.
};

struct Warp {
  Block& block;
  uint32_t id;
  uint32_t speed;  // The odds that the scheduler gives it a turn, out of kFullSpeed.
  int leader;      // The lane that elect_one picks.
  std::vector<std::unique_ptr<Thread>> lanes;
  uint32_t runnable = 0;
  int registers = 0;

  Gate converge;
  const char* converging_for = nullptr;
  uint64_t exchanged[2][kWarpSize] = {};
  float mma_operands[2][16 + 8][8] = {};  // The rows of a, then those of b

  std::deque<Wgmma> wgmmas;  // Those that no wait has covered yet.
  int64_t wgmmas_multiplied = 0, wgmmas_done = 0;

  // Orders what each lane has done or seen before all that any does next. Returns what they know.
  const Clock& order_lanes();
};

struct Block {
  Rank& rank;
  int idx;
  size_t shared_bytes;
  std::unique_ptr<uint8_t, decltype(&std::free)> shared{nullptr, std::free};
  std::deque<Warp> warps;
  std::deque<Mbarrier> mbarriers;
  Memory cells, staged;  // What has happened to its shared memory, from the first access on.
  std::array<Gate, 16> barriers;
  Gate cluster_barrier;  // The first block's serves the cluster.
  WaitList wanting_registers;
  int free_registers = 0, live_threads = 0, tma_in_flight = 0;
  Clock departed;  // What the threads that have exited had seen.

  Block& in_cluster(int cluster_rank);
  // Checks that `bytes` at `pointer` lie in this block's shared memory.
  uint32_t offset_of(const void* pointer, size_t bytes, size_t alignment) const {
    const size_t offset = uintptr_t(pointer) - uintptr_t(shared.get());
    if (offset > shared_bytes || bytes > shared_bytes - offset) {
      fail("accesses shared memory out of bounds");
    }
    if (offset % alignment) fail("shared address ", offset, " is not a multiple of ", alignment);
    return offset;
  }
  // Fails unless `unit`, at the order of `issuer`, may touch these bytes of it.
  void check_fenced(const Observer& issuer, uint32_t offset, size_t bytes, const char* unit) const;
};

struct Rank {
  int idx;
  std::vector<Region>& regions;
  std::span<const Launch> launches;  // The first is running.
  std::deque<Block> blocks;
  int live_blocks = 0;
  Gate grid_barrier;

  const Launch& launch() const { return launches.front(); }
};

struct Thread {
  Warp& warp;
  int idx;
  Observer observer;
  Clock seen_at_proxy_fence;
  Fiber fiber;
  Clock seen_at_cluster_barrier;
  bool exited = false;
  const char* waits_for = nullptr;
  const void* waits_on = nullptr;
  Region* last_region = nullptr;

  std::map<const Flag*, uint64_t> polled;  // Versions seen since the last pause.
  bool watches_time = false;
  uint64_t progress_seen = 0;
  int idle_steps = 0;

  std::vector<std::function<void()>> copies;  // copy_async calls that no arrival covers yet.
  std::vector<std::pair<Bytes16*, Bytes16>> staged_copies;  // Only a wait lands these.
  int arrivals_after_copies = 0;                            // Those still to happen.
  WaitList waiting_for_copies;
  bool must_wait_for_copies = false;
  std::vector<uint32_t> unfenced;  // The piece of each staged access since the last proxy fence.

  int64_t wgmmas_issued = 0;
  int wgmma_groups = 0;
  bool wgmma_fenced = false;

  Block& block() const { return warp.block; }
  Rank& rank() const { return warp.block.rank; }
  int lane() const { return idx % kWarpSize; }
};

inline thread_local Thread* running_thread;
inline Thread& current() { return *running_thread; }
History& history();

// Suspends the running thread. Whoever may change what it waits for wakes `list`.
void suspend(WaitList& list, const char* what, const void* object = nullptr);
void wake(WaitList& list);
void maybe_yield();
// Wakes those that polled it, and then paused.
void note_change(Flag& flag);

// A thread spins if it takes very many idle steps while no thread stores, starts TMA or exits.
void note_idle(const char* doing);
void note_progress();

// Runs `effect` at a seeded moment: at the latest, when no thread can go on without it.
void later(std::function<void()> effect);

// Which thread had this moment.
std::string describe(Moment moment);

// The state of the mbarrier that lies in `block` where `own_twin` lies in the running thread's.
// Fails unless its init is visible to that thread.
Mbarrier& use_mbarrier(Block& block, const Barrier& own_twin);
void check_init_fenced(const Mbarrier& barrier, const char* user);
// Releases the running thread's own accesses into this phase, ahead of its arrival.
void begin_arrival(Mbarrier& barrier);
// Counts arrivals and bytes, and completes the phase if none is missing.
void update(Mbarrier& barrier, int arrivals, int64_t bytes);
// Fails if TMA or another block might reach the block's mbarriers after its last thread is gone.
void check_mbarriers_at_exit(const Block& block);

// Waits for the other lanes, which must all be at the same kind of instruction. Orders no memory.
void converge(const char* instruction);

}  // namespace megamoe::hw
