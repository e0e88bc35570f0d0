// The barriers of a block and of a cluster. Neither waits for a thread that has exited.
#include <algorithm>

#include "machine.h"

namespace executor {
namespace {

void open_if_full(Block& block, int barrier) {
  std::vector<Thread*>& waiting = block.at_barrier[barrier];
  if (waiting.empty()) return;
  const auto count_of = [&](const Thread* thread) -> size_t {
    const auto& operands = thread->instruction().operands;
    return operands.size() > 1 ? thread->get(operands[1]) : block.alive;
  };
  check(count_of(waiting.front()) == count_of(waiting.back()),
        "threads disagree on a barrier's count");
  if (waiting.size() < count_of(waiting.front())) return;
  for (Thread* thread : waiting) thread->unpark();
  waiting.clear();
}

void open_if_full(Cluster& cluster) {
  if (cluster.arrived == 0 || cluster.arrived != cluster.alive) return;
  cluster.arrived = 0;
  ++cluster.phase;
  note_progress();
}

}  // namespace

void arrive_at_barrier(Thread& thread, const Instruction& instruction) {
  const uint64_t barrier = thread.get(instruction.operands[0]);
  check(barrier < kNumBarriers, "no such barrier");
  const int count = instruction.has(kWholeWarp) ? kWarpSize : 1;
  Thread* first = gather(thread, count);
  if (!first) return;
  for (int idx = 0; idx < count; ++idx) thread.block->at_barrier[barrier].push_back(first + idx);
  open_if_full(*thread.block, barrier);
}

void arrive_in_cluster(Thread& thread) {
  Cluster& cluster = *thread.block->cluster;
  check(thread.cluster_phase == cluster.phase,
        "two arrivals on the cluster's barrier in one phase");
  ++thread.cluster_phase;
  ++cluster.arrived;
  open_if_full(cluster);
}

void exit_thread(Thread& thread) {
  check(thread.copies_in_flight == 0, "a thread exits with a cp.async in flight");
  check(thread.groups_committed == thread.groups_finished, "a thread exits with a wgmma in flight");
  Block& block = *thread.block;
  Cluster& cluster = *block.cluster;
  thread.has_exited = true;
  --block.alive;
  --cluster.alive;
  if (thread.cluster_phase > cluster.phase) --cluster.arrived;
  note_progress();
  for (int barrier = 0; barrier < kNumBarriers; ++barrier) open_if_full(block, barrier);
  open_if_full(cluster);
  check(block.alive || std::ranges::max(block.writes.counts) == 0,
        "a block exits with a copy in flight");
}

}  // namespace executor
