// The state of running kernels. Memory is sequentially consistent, and only TMA, cp.async and wgmma
// are asynchronous.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>

#include "numbers.h"
#include "program.h"

namespace executor {

inline constexpr int kWarpSize = 32, kWarpgroupSize = 128, kNumBarriers = 16;
inline constexpr uint32_t kSharedStart = 1024;  // An H100 keeps the first KiB for itself.
inline constexpr int kRankShift = 24;   // A shared address has its block's rank in the top byte.
inline constexpr int kSpaceShift = 56;  // A generic address has its space there.

// Time counts the scheduler's rounds. To store, signal or pass a barrier is progress.
inline uint64_t now, last_progress;
inline void note_progress() { last_progress = now; }

struct Mbarrier {
  int expected, pending, pending_bytes = 0;
  uint32_t phase = 0;

  void update(int arrivals, int more_bytes);
};

struct Block;

struct Thread {
  Block* block;
  int idx, pc = 0;
  std::vector<uint64_t> registers;
  std::vector<uint8_t> local;
  bool has_exited = false;
  bool is_parked = false;  // At `pc`, until others arrive.

  // After a failed try_wait it naps, unless that barrier moves on.
  const Mbarrier* watched = nullptr;
  uint32_t watched_phase = 0;
  uint64_t nap_until = 0;

  uint32_t cluster_phase = 0;
  int copies_in_flight = 0;
  uint64_t last_copy_due = 0;
  uint32_t groups_committed = 0, groups_finished = 0;  // Of wgmma.

  const Instruction& instruction() const;

  // A wgmma leaves its group's number above the 32 bits of each result. Only `mov` may carry it on.
  uint64_t get(const Operand& operand) const {
    const uint64_t value = registers[operand.reg];
    if (operand.bits != 32) return operand.negated ? !value : value + operand.constant;
    check(value >> 32 <= groups_finished, "an accumulator is read before a wait covers its wgmma");
    return uint32_t(value + operand.constant);
  }

  void set(const Operand& operand, uint64_t value) {
    registers[operand.reg] = low_bits(value, operand.bits);
  }

  void unpark() {
    is_parked = false;
    ++pc;
    note_progress();
  }
};

// The offsets of the 16-byte pieces of shared memory that a wgmma reads.
using Pieces = std::vector<uint32_t>;

struct Warp {
  std::deque<std::vector<std::shared_ptr<Pieces>>> wgmma_groups{1};  // The last is still open.
  bool has_fenced = false;
  int registers = 0;
  int speed = 8;  // It runs in this many of eight rounds.
};

struct Cluster {
  std::vector<Block*> blocks;
  int arrived = 0, alive = 0;  // Threads
  uint32_t phase = 0;
};

// For each word of shared memory, how many asynchronous accesses to it are in flight.
struct InFlight {
  std::vector<uint16_t> counts;

  void add(uint32_t offset, uint32_t bytes, int change) {
    for (uint32_t word = offset / 4; word < (offset + bytes) / 4; ++word) counts[word] += change;
  }
};

enum class Access { kRead, kWrite };

struct Block {
  const Launch* launch;
  Cluster* cluster;
  int idx, rank, alive, free_registers = 0;
  std::vector<uint8_t> shared;
  InFlight reads, writes;
  std::map<uint32_t, Mbarrier> mbarriers;
  std::vector<Thread*> at_barrier[kNumBarriers];
  std::vector<Thread> threads;
  std::vector<Warp> warps;

  uint8_t* access_shared(uint32_t offset, uint32_t bytes, Access access);
};

inline const Instruction& Thread::instruction() const { return block->launch->kernel->code[pc]; }

struct SharedPlace {
  Block* block;
  uint32_t offset;
};

// Bits 7 and up of an address choose among the 16-byte pieces of a span. A span of 0 is no swizzle.
inline uint32_t swizzled(uint32_t address, uint32_t span) {
  return span ? address ^ (address >> 3 & (span - 16)) : address;
}

// scheduler.cc
uint64_t random_below(uint64_t limit);
void at_time(uint64_t when, std::function<void()> event);

// step.cc. Runs instructions until the thread gives way to others.
void run_thread(Thread& thread);

// memory.cc
uint64_t generic_window(Space space);
SharedPlace shared_place(Thread& thread, Space space, uint64_t address);
uint8_t* access_memory(Thread& thread, Space space, uint64_t address, uint32_t bytes,
                       Access access);
void load_or_store(Thread& thread, const Instruction& instruction);
void add_atomically(Thread& thread, const Instruction& instruction);

// arithmetic.cc
void compute(Thread& thread, const Instruction& instruction);

// collectives.cc. Both park the thread. The last to join a collective does the work for all.
void join_collective(Thread& thread, const Instruction& instruction);
// The last of `count` neighbouring threads to arrive gets the first of them, and the others null.
Thread* gather(Thread& thread, int count);

// barriers.cc
void arrive_at_barrier(Thread& thread, const Instruction& instruction);
void arrive_in_cluster(Thread& thread);
void exit_thread(Thread& thread);

// mbarriers.cc
Mbarrier& mbarrier_at(SharedPlace place);
void use_mbarrier(Thread& thread, const Instruction& instruction);

// copies.cc
void start_copy(Thread& thread, const Instruction& instruction);

// wgmma.cc
void multiply(Thread* warpgroup, const Instruction& instruction);
void control_wgmma(Thread* lanes, const Instruction& instruction);

}  // namespace executor
