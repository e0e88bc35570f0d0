// The interpreted GPUs: every CUDA thread is a fiber, and a seeded scheduler interleaves warps,
// blocks, ranks and the completions of asynchronous instructions.
#pragma once

#include <array>
#include <deque>
#include <list>
#include <optional>
#include <random>
#include <span>
#include <utility>

#include "common/require.h"
#include "interpret/fiber.h"
#include "interpret/hardware.h"
#include "interpret/memory.h"
#include "interpret/shared_memory.h"

namespace megamoe::interpret {

struct Thread;
struct Warp;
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

// One wgmma of one warp. It can run once all 32 lanes have issued it.
struct Wgmma {
  WgmmaShape shape;
  Observer issuer;  // The first lane to issue it.
  std::array<void*, hw::kWarpSize> accumulators = {};
  std::array<const uint32_t*, hw::kWarpSize> a_registers = {};  // Null for A in shared memory.
  uint32_t a_as_issued[hw::kWarpSize][4] = {};
  int lanes = 0, group = 0;
  std::unique_ptr<float[]> product;  // Once it has read its operands; null for one that is NaN.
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
  uint64_t exchanged[2][hw::kWarpSize] = {};

  std::deque<Wgmma> wgmmas;  // Those that no wait has covered yet.
  int64_t wgmmas_multiplied = 0, wgmmas_done = 0;

  // Orders what each lane has done or seen before all that any does next. Returns what they know.
  const Clock& order_lanes();
};

struct Block {
  Rank& rank;
  int idx;
  std::unique_ptr<uint8_t, decltype(&std::free)> shared{nullptr, std::free};
  std::deque<Warp> warps;
  std::deque<Mbarrier> mbarriers;
  SharedHistory history;
  StagedHistory staged;
  std::array<Gate, 16> barriers;
  Gate cluster_barrier;  // The first block's serves the cluster.
  WaitList wanting_registers;
  int free_registers = 0, live_threads = 0, tma_in_flight = 0;
  Clock departed;  // What the threads that have exited had seen.

  Block& in_cluster(int cluster_rank);
  // Checks that `bytes` at `pointer` lie in this block's shared memory.
  uint32_t offset_of(const void* pointer, size_t bytes, size_t alignment) const;
};

struct Rank {
  int idx;
  std::vector<Region>& regions;
  std::span<const Command> commands;  // The first is running.
  std::deque<Block> blocks;
  int live_blocks = 0;
  Gate grid_barrier;

  const Launch& launch() const { return std::get<Launch>(commands.front()); }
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
  int arrivals_after_copies = 0;              // Those still to happen.
  WaitList waiting_for_copies;
  bool must_wait_for_copies = false;
  std::vector<uint32_t> unfenced;  // The offsets of staged accesses since the last proxy fence.

  int64_t wgmmas_issued = 0;
  int wgmma_groups = 0;
  bool wgmma_fenced = false;

  Block& block() const { return warp.block; }
  Rank& rank() const { return warp.block.rank; }
  int lane() const { return idx % hw::kWarpSize; }
};

class Machine {
 public:
  Machine(History& history, const Settings& settings);

  // Runs each rank's commands to their end; a null stream is a rank that never came. Throws
  // std::runtime_error on any fault.
  void run(std::span<hw::Stream* const> streams);

  History& history() { return history_; }
  uint64_t now() const { return now_; }

  // Suspends the running thread until `done` holds. Whoever may change that wakes `list`.
  template <class Done>
  void wait(WaitList& list, const char* what, const void* object, Done&& done) {
    while (!done()) suspend(&list, what, object);
  }
  void wake(WaitList& list);
  void maybe_yield();

  // Suspends the running thread until a flag that it polled changes, or time passes.
  void pause();
  void wake_pollers();

  // A thread spins if it takes very many idle steps while no thread stores, starts TMA or exits.
  void note_idle(const char* doing);
  void note_progress() { ++progress_; }

  // Runs `effect` at a seeded moment: at the latest, when no thread can go on without it.
  void later(std::function<void()> effect) { effects_.push_back(std::move(effect)); }

 private:
  static void thread_main();
  void suspend(WaitList* list, const char* what, const void* object);
  void make_runnable(Thread& thread);
  void start_next_launch(Rank& rank);
  void add_block(Rank& rank, const Clock& start);
  void finish_launch(Rank& rank);
  void run_some_warp();
  void run_some_effect();
  bool pass_time();
  std::string describe_deadlock() const;

  History& history_;
  Settings settings_;
  std::mt19937 random_;
  uint32_t effect_odds_;
  Fiber scheduler_;
  std::deque<Rank> ranks_;
  std::vector<Warp*> runnable_;
  std::vector<std::function<void()>> effects_;
  WaitList pollers_;
  uint64_t now_ = 0, progress_ = 0;
  std::optional<std::string> fault_;
};

Machine& machine();
Thread& current();

// Ends the whole run. The machine adds which thread failed.
template <class... Parts>
[[noreturn]] void fail(const Parts&... message) {
  throw std::runtime_error(concat(message...));
}

// Which thread had this moment.
std::string describe(Moment moment);
[[noreturn]] void fail_race(bool writes, const std::string& place, const char* theirs,
                            Moment moment);

// The state of the mbarrier that lies in `block` where `own_twin` lies in the running thread's.
// Fails unless its init is visible to that thread, or to the TMA that it starts.
Mbarrier& use_mbarrier(Block& block, const hw::Barrier& own_twin);
Mbarrier& use_mbarrier_for_tma(Block& block, const hw::Barrier& own_twin);
// Releases the running thread's own accesses into this phase, ahead of its arrival.
void begin_arrival(Mbarrier& barrier);
// Counts arrivals and bytes, and completes the phase if none is missing.
void update(Mbarrier& barrier, int arrivals, int64_t bytes);
// Fails if TMA or another block might reach the block's mbarriers after its last thread is gone.
void check_mbarriers_at_exit(const Block& block);

// Waits for the other lanes, which must all be at the same kind of instruction. Orders no memory.
void converge(const char* instruction);

}  // namespace megamoe::interpret
