// Runs the launches of all devices in rounds. Every thread has its own program counter, and warps
// run at random speeds.
#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <random>

#include "machine.h"

namespace executor {
namespace {

constexpr uint64_t kRoundsOfADeadlock = 3000;
constexpr uint32_t kUnwritten = 0x7ff5deaf;  // A register's first value: a NaN, and no address.
constexpr unsigned kRegistersOfAnSm = 65536;

std::mt19937_64 generator;
std::multimap<uint64_t, std::function<void()>> events;
std::map<int, std::deque<Launch>> queues;

std::string describe(const Thread& thread) {
  using std::to_string;
  return "device " + to_string(thread.block->launch->device) + " block " +
         to_string(thread.block->idx) + " thread " + to_string(thread.idx) + " at instruction " +
         to_string(thread.pc) + " `" + thread.instruction().text + "`";
}

std::array<unsigned, 3> coordinates(unsigned idx, const unsigned* sizes) {
  return {idx % sizes[0], idx / sizes[0] % sizes[1], idx / sizes[0] / sizes[1]};
}

// All blocks of a launch are resident together.
class Grid {
 public:
  explicit Grid(Launch launch) : launch_(std::move(launch)) {
    if (launch_.cooperative) barrier_ = reinterpret_cast<uint64_t>(std::memset(allocate(8), 0, 8));
    const unsigned* grid = launch_.grid;
    for (unsigned idx = 0; idx < grid[0] * grid[1] * grid[2]; ++idx) add_block(idx);
  }

  // Whether any thread is left.
  bool run_round() {
    bool is_alive = false;
    for (Block& block : blocks_) {
      for (size_t idx = 0; idx < block.warps.size() && block.alive; ++idx) {
        Warp& warp = block.warps[idx];
        if (random_below(100) == 0) warp.speed = 1 << random_below(4);
        if (int(random_below(8)) >= warp.speed) continue;
        const int order = random_below(kWarpSize);
        for (int lane = 0; lane < kWarpSize; ++lane) {
          run_if_ready(block.threads[idx * kWarpSize + (lane ^ order)]);
        }
      }
      is_alive |= block.alive > 0;
    }
    return is_alive;
  }

  void report_deadlock() const {
    for (const Block& block : blocks_) {
      for (const Thread& thread : block.threads) {
        if (!thread.has_exited) throw Fault("deadlock: " + describe(thread));
      }
    }
  }

 private:
  void add_block(unsigned idx) {
    const unsigned threads = launch_.block[0] * launch_.block[1] * launch_.block[2];
    check(threads <= launch_.kernel->max_threads && threads % kWarpSize == 0,
          "the size of a block");
    const auto [x, y, z] = coordinates(idx, launch_.grid);
    const unsigned* span = launch_.cluster;
    Cluster& cluster = clusters_[{x / span[0], y / span[1], z / span[2]}];
    Block& block = blocks_.emplace_back(
        Block{&launch_, &cluster, int(idx), int(cluster.blocks.size()), int(threads)});
    cluster.blocks.push_back(&block);
    cluster.alive += threads;
    block.shared.assign(kSharedStart + launch_.shared_bytes, 0xff);
    block.reads.counts.resize(block.shared.size() / 4 + 1);
    block.writes = block.reads;
    block.warps.resize(threads / kWarpSize);
    for (Warp& warp : block.warps)
      warp.registers = std::min(kRegistersOfAnSm / threads / 8 * 8, 256u);
    for (unsigned thread_idx = 0; thread_idx < threads; ++thread_idx) {
      Thread& thread = block.threads.emplace_back(Thread{&block, int(thread_idx)});
      thread.registers = special_registers(block, thread_idx);
      thread.registers.resize(launch_.kernel->num_registers, kUnwritten);
      thread.local.assign(launch_.kernel->local_bytes, 0xff);
    }
  }

  // In the order of kSpecialRegisters.
  std::vector<uint64_t> special_registers(const Block& block, unsigned thread_idx) const {
    const unsigned *grid = launch_.grid, *size = launch_.block, *span = launch_.cluster;
    const auto tid = coordinates(thread_idx, size);
    const auto [x, y, z] = coordinates(block.idx, grid);
    const uint64_t rank = block.rank;
    return {0,
            0,
            thread_idx % kWarpSize,
            barrier_ >> 32,
            uint32_t(barrier_),
            rank,
            tid[0],
            tid[1],
            tid[2],
            size[0],
            size[1],
            size[2],
            x,
            y,
            z,
            grid[0],
            grid[1],
            grid[2],
            x % span[0],
            y % span[1],
            z % span[2],
            span[0],
            span[1],
            span[2],
            x / span[0],
            y / span[1],
            z / span[2],
            rank << kRankShift | kSharedStart};
  }

  static void run_if_ready(Thread& thread) {
    if (thread.has_exited || thread.is_parked) return;
    if (thread.watched && thread.watched->phase == thread.watched_phase && now < thread.nap_until) {
      return;
    }
    thread.watched = nullptr;
    try {
      run_thread(thread);
    } catch (const Fault& fault) {
      throw Fault(fault.what() + (": " + describe(thread)));
    }
  }

  const Launch launch_;
  // Cooperative groups find the counter of the grid's barrier through two environment registers.
  uint64_t barrier_ = 0;
  std::map<std::array<unsigned, 3>, Cluster> clusters_;
  std::list<Block> blocks_;
};

}  // namespace

uint64_t random_below(uint64_t limit) { return generator() % limit; }

void at_time(uint64_t when, std::function<void()> event) { events.emplace(when, std::move(event)); }

void enqueue(Launch launch) { queues[launch.device].push_back(std::move(launch)); }

void synchronize() {
  generator.seed(settings.seed);
  std::map<int, std::unique_ptr<Grid>> running;
  for (note_progress();; ++now) {
    for (auto& [device, queue] : queues) {
      if (queue.empty() || running.contains(device)) continue;
      running[device] = std::make_unique<Grid>(std::move(queue.front()));
      queue.pop_front();
    }
    if (running.empty()) return;
    while (!events.empty() && events.begin()->first <= now) {
      events.extract(events.begin()).mapped()();
      note_progress();
    }
    std::erase_if(running, [](auto& entry) { return !entry.second->run_round(); });
    if (now - last_progress >= kRoundsOfADeadlock) running.begin()->second->report_deadlock();
  }
}

void abandon_launches() {
  events.clear();
  queues.clear();
}

}  // namespace executor
