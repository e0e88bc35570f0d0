// Runs one thread. It gives way wherever it waits, polls or signals, so that others interleave
// there.
#include "machine.h"

namespace executor {
namespace {

constexpr int kLongestTurn = 2000;
constexpr uint64_t kFirstNanosecond = uint64_t{1} << 60, kNanosecondsPerRound = 100;

enum class Next {
  kGoOn,
  kGiveWay,
  kStay,  // At this instruction, to try again or until another thread moves it on.
};

Next execute(Thread& thread, const Instruction& instruction) {
  switch (instruction.op) {
    case Op::kUnknown:
      throw Fault("not modelled");
    case Op::kTrap:
      throw Fault("trap");
    case Op::kNothing:
      return Next::kGoOn;
    case Op::kSleep:
      return Next::kGiveWay;
    case Op::kBranch:
      thread.pc = instruction.target - 1;
      return Next::kGoOn;
    case Op::kReturn:
      exit_thread(thread);
      return Next::kStay;
    case Op::kTimer:
      thread.set(instruction.operands[0], kFirstNanosecond + now * kNanosecondsPerRound);
      return Next::kGoOn;

    case Op::kLoad:
    case Op::kStore:
      load_or_store(thread, instruction);
      return instruction.has(kPolls) ? Next::kGiveWay : Next::kGoOn;
    case Op::kAtom:
    case Op::kRed:
      add_atomically(thread, instruction);
      return Next::kGiveWay;

    case Op::kShuffle:
    case Op::kVote:
    case Op::kElect:
    case Op::kSyncWarp:
    case Op::kLoadMatrix:
    case Op::kMma:
    case Op::kSetMaxRegisters:
    case Op::kWgmma:
    case Op::kWgmmaFence:
    case Op::kWgmmaCommit:
    case Op::kWgmmaWait:
      join_collective(thread, instruction);
      return Next::kStay;

    case Op::kBarrier:
      arrive_at_barrier(thread, instruction);
      return Next::kStay;
    case Op::kClusterArrive:
      arrive_in_cluster(thread);
      return Next::kGoOn;
    case Op::kClusterWait:
      return thread.block->cluster->phase == thread.cluster_phase ? Next::kGoOn : Next::kStay;

    case Op::kMbarrierInit:
    case Op::kMbarrierArrive:
    case Op::kMbarrierExpect:
    case Op::kMbarrierTest:
      use_mbarrier(thread, instruction);
      return thread.watched || instruction.op == Op::kMbarrierArrive ? Next::kGiveWay : Next::kGoOn;

    case Op::kCopy:
    case Op::kCopyArrive:
    case Op::kTma:
    case Op::kTmaPrefetch:
      start_copy(thread, instruction);
      return Next::kGoOn;
    case Op::kCopyWait:
      return thread.copies_in_flight ? Next::kStay : Next::kGoOn;

    default:
      compute(thread, instruction);
      return Next::kGoOn;
  }
}

}  // namespace

void run_thread(Thread& thread) {
  const Instruction* code = thread.block->launch->kernel->code.data();
  Next next = Next::kGoOn;
  for (int count = 0; count < kLongestTurn && next == Next::kGoOn; ++count) {
    const Instruction& instruction = code[thread.pc];
    if (thread.get(instruction.guard)) {
      instruction.has_run = true;
      next = execute(thread, instruction);
    }
    if (next != Next::kStay) ++thread.pc;
  }
}

}  // namespace executor
