#include "interpret/machine.h"

#include <algorithm>
#include <cfenv>
#include <cstring>

namespace megamoe::interpret {
namespace {

constexpr uint32_t kFullSpeed = 256;
constexpr int kRegisterFile = 65536;
// Past the longest timeout that a workspace accepts.
constexpr uint64_t kEndOfTime = uint64_t{1} << 62;
// Well above the longest honest wait, which polls once for each block of each rank.
constexpr int kMaxIdleSteps = 1 << 15;

thread_local Machine* running_machine;
thread_local Thread* running_thread;

// XLA's threads flush subnormals to zero, and a GPU does not.
class DefaultFloatMode {
 public:
  DefaultFloatMode() { std::fegetenv(&previous_), std::fesetenv(FE_DFL_ENV); }
  ~DefaultFloatMode() { std::fesetenv(&previous_); }

 private:
  std::fenv_t previous_;
};

void zero(Rank& rank, const Zeroing& command) {
  for (Region& region : rank.regions) {
    if (!region.writable() || !region.contains(command.global, command.bytes)) continue;
    std::memset(command.global, 0, command.bytes);
    return region.forget_flags(command.global, command.bytes);
  }
  fail("a memset of ", command.bytes, " bytes is out of bounds");
}

bool has_news(const Thread& thread) {
  return std::any_of(thread.polled.begin(), thread.polled.end(),
                     [](auto& seen) { return seen.first->version != seen.second; });
}

// Whether a copy happened to land in time does not matter: the kernel must know that it has.
void leave(Thread& thread) {
  Block& block = thread.block();
  if (thread.warp.wgmmas_done < thread.wgmmas_issued) fail("exits with a wgmma in flight");
  if (thread.must_wait_for_copies) fail("exits with no wait_for_copies since its last copy_async");
  block.departed.join(thread.observer.seen);
  machine().note_progress();
  if (--block.live_threads > 0) return;
  if (block.tma_in_flight) fail("is the last of its block to exit, with a copy in flight");
  check_mbarriers_at_exit(block);
  --thread.rank().live_blocks;
}

}  // namespace

Machine& machine() { return *running_machine; }
Thread& current() { return *running_thread; }

std::string describe(Moment moment) {
  return concat(machine().history().describe(moment.warp()), " lane ", moment.lane());
}

void fail_race(bool writes, const std::string& place, const char* theirs, Moment moment) {
  fail("race: it ", writes ? "writes " : "reads ", place, " with nothing to order that after the ",
       theirs, " by ", describe(moment));
}

Block& Block::in_cluster(int cluster_rank) {
  const int size = rank.launch().cluster_size;
  if (cluster_rank >= size) fail("names block ", cluster_rank, " of a cluster of ", size);
  Block& other = rank.blocks[idx / size * size + cluster_rank];
  if (other.live_threads == 0) fail("reaches into block ", other.idx, ", which has exited");
  return other;
}

uint32_t Block::offset_of(const void* pointer, size_t bytes, size_t alignment) const {
  const size_t offset = uintptr_t(pointer) - uintptr_t(shared.get());
  const size_t size = rank.launch().shared_bytes;
  if (offset > size || bytes > size - offset) fail("accesses shared memory out of bounds");
  if (offset % alignment) fail("shared address ", offset, " is not a multiple of ", alignment);
  return offset;
}

Machine::Machine(History& history, const Settings& settings)
    : history_(history), settings_(settings), random_(settings.seed) {
  // From asynchronous work that lands as late as it can, to work that lands almost at once.
  effect_odds_ = std::array<uint32_t, 4>{0, 8, 64, 224}[settings.seed % 4];
}

void Machine::run(std::span<hw::Stream* const> streams) {
  const DefaultFloatMode float_mode;
  running_machine = this;
  for (int idx = 0; idx < int(streams.size()); ++idx) {
    if (!streams[idx]) continue;
    start_next_launch(ranks_.emplace_back(idx, streams[idx]->regions, streams[idx]->commands));
  }
  const auto busy = [](const Rank& rank) { return !rank.commands.empty(); };
  for (; std::any_of(ranks_.begin(), ranks_.end(), busy); ++now_) {
    if (!effects_.empty() && (runnable_.empty() || random_() % kFullSpeed < effect_odds_)) {
      run_some_effect();
    } else if (!runnable_.empty()) {
      run_some_warp();
    } else if (!pass_time()) {
      fail(describe_deadlock());
    }
  }
}

void Machine::start_next_launch(Rank& rank) {
  for (; !rank.commands.empty(); rank.commands = rank.commands.subspan(1)) {
    if (const auto* zeroing = std::get_if<Zeroing>(&rank.commands.front())) {
      zero(rank, *zeroing);
      continue;
    }
    rank.live_blocks = rank.launch().blocks;
    for (int i = 0; i < rank.live_blocks; ++i) add_block(rank, history_.rank_clocks[rank.idx]);
    return;
  }
}

void Machine::add_block(Rank& rank, const Clock& start) {
  const Launch& launch = rank.launch();
  Block& block = rank.blocks.emplace_back(rank, int(rank.blocks.size()));
  const size_t bytes = (launch.shared_bytes / 1024 + 1) * 1024;
  block.shared.reset(static_cast<uint8_t*>(std::aligned_alloc(1024, bytes)));
  std::memset(block.shared.get(), kPoison, bytes);
  block.live_threads = launch.threads;
  for (int first = 0; first < launch.threads; first += hw::kWarpSize) {
    // Most warps keep pace, and a few lag far behind.
    const bool lags = rank.idx == settings_.slow_rank || random_() % 4 == 0;
    const uint32_t id = history_.warp_id(rank.idx, block.idx, first / hw::kWarpSize);
    const int leader = random_() % hw::kWarpSize;
    Warp& warp = block.warps.emplace_back(block, id, lags ? 4 : kFullSpeed, leader);
    warp.registers = std::min(kRegisterFile / launch.threads / 8 * 8, 256);
    for (int lane = 0; lane < hw::kWarpSize; ++lane) {
      const Observer observer = {{id * hw::kWarpSize + lane, start.time_of(id) + 1}, start};
      warp.lanes.emplace_back(new Thread{warp, first + lane, observer, start, Fiber(thread_main)});
      make_runnable(*warp.lanes.back());
    }
  }
}

void Machine::finish_launch(Rank& rank) {
  // What is left of this rank's effects names work that is already done.
  while (!effects_.empty()) run_some_effect();
  for (Block& block : rank.blocks) {
    for (Warp& warp : block.warps) history_.rank_clocks[rank.idx].join(warp.order_lanes());
  }
  rank.blocks.clear();
  rank.commands = rank.commands.subspan(1);
  start_next_launch(rank);
}

void Machine::thread_main() {
  Thread& thread = current();
  try {
    thread.rank().launch().run(thread.block().shared.get());
    leave(thread);
  } catch (const std::exception& error) {
    machine().fault_ = concat(describe(thread.observer.now), ": ", error.what());
  }
  thread.exited = true;
  thread.fiber.switch_to(machine().scheduler_);
}

void Machine::run_some_warp() {
  size_t idx;
  do {
    idx = random_() % runnable_.size();
  } while (random_() % kFullSpeed >= runnable_[idx]->speed);
  Warp& warp = *std::exchange(runnable_[idx], runnable_.back());
  runnable_.pop_back();

  const uint32_t lanes = std::exchange(warp.runnable, 0), order = random_() % hw::kWarpSize;
  for (uint32_t i = 0; i < hw::kWarpSize; ++i) {
    if (!(lanes >> (i ^ order) & 1)) continue;
    running_thread = warp.lanes[i ^ order].get();
    scheduler_.switch_to(running_thread->fiber);
    if (fault_) fail(*fault_);
  }
  if (warp.block.rank.live_blocks == 0) finish_launch(warp.block.rank);
}

void Machine::run_some_effect() {
  std::swap(effects_[random_() % effects_.size()], effects_.back());
  const std::function<void()> effect = std::move(effects_.back());
  effects_.pop_back();
  effect();
}

void Machine::suspend(WaitList* list, const char* what, const void* object) {
  Thread& thread = current();
  if (list) list->push_back(&thread);
  thread.waits_for = what, thread.waits_on = object;
  thread.fiber.switch_to(scheduler_);
}

void Machine::make_runnable(Thread& thread) {
  if (!thread.warp.runnable) runnable_.push_back(&thread.warp);
  thread.warp.runnable |= 1u << thread.lane();
}

void Machine::wake(WaitList& list) {
  for (Thread* thread : list) make_runnable(*thread);
  list.clear();
}

void Machine::maybe_yield() {
  if (random_() % 4) return;
  make_runnable(current());
  suspend(nullptr, "its turn", nullptr);
}

void Machine::pause() {
  Thread& thread = current();
  if (!has_news(thread)) suspend(&pollers_, "a counter or flag in global memory", nullptr);
  thread.polled.clear();
  thread.watches_time = false;
}

void Machine::wake_pollers() {
  std::erase_if(pollers_, [&](Thread* thread) {
    return has_news(*thread) && (make_runnable(*thread), true);
  });
}

void Machine::note_idle(const char* doing) {
  Thread& thread = current();
  if (std::exchange(thread.progress_seen, progress_) != progress_) thread.idle_steps = 0;
  if (++thread.idle_steps < kMaxIdleSteps) return;
  fail("spins: it keeps ", doing, " while no thread stores, starts TMA or exits");
}

// Time jumps only when nothing else can happen, so a slow rank never misses a deadline.
bool Machine::pass_time() {
  const auto watches = [](const Thread* thread) { return thread->watches_time; };
  if (now_ > kEndOfTime || std::none_of(pollers_.begin(), pollers_.end(), watches)) return false;
  now_ = 2 * now_ + 1'000'000;
  wake(pollers_);
  return true;
}

std::string Machine::describe_deadlock() const {
  std::string report = "deadlock:";
  for (const Rank& rank : ranks_) {
    for (const Block& block : rank.blocks) {
      for (const Warp& warp : block.warps) {
        // Lanes that only wait for the rest of their warp are not the cause.
        const Thread* cause = nullptr;
        for (const auto& lane : warp.lanes) {
          if (!lane->exited && (!cause || cause->waits_on == &warp.converge)) cause = lane.get();
        }
        if (!cause) continue;
        report += concat("\n  ", history_.describe(warp.id), " waits for ", cause->waits_for);
        const size_t offset = uintptr_t(cause->waits_on) - uintptr_t(block.shared.get());
        if (offset < rank.launch().shared_bytes) report += concat(" at shared address ", offset);
      }
    }
  }
  return report;
}

}  // namespace megamoe::interpret

namespace megamoe::hw {

using interpret::current;

int thread_idx() { return current().idx; }
int block_idx() { return current().block().idx; }
int block_count() { return current().rank().launch().blocks; }
void pause() { interpret::machine().pause(); }

uint64_t now_ns() {
  current().watches_time = true;
  return interpret::machine().now();
}

uint32_t shared_address(const void* pointer) { return current().block().offset_of(pointer, 1, 1); }

}  // namespace megamoe::hw
