// Instructions that a warp or a warpgroup executes together.
#include <algorithm>
#include <array>

#include "machine.h"

namespace executor {
namespace {

// What one lane receives: a value, a value and a predicate, or a register for each matrix.
using LaneResults = std::array<uint64_t, 4>;

LaneResults load_matrices(Thread* lanes, int lane, const Instruction& instruction) {
  LaneResults results = {};
  for (size_t matrix = 0; matrix < instruction.operands[0].items.size(); ++matrix) {
    const auto element = [&](int row, int column) -> uint32_t {
      if (instruction.has(kTransposes)) std::swap(row, column);
      const uint64_t address = lanes[8 * matrix + row].get(instruction.operands[1]);
      return reinterpret_cast<uint16_t*>(
          access_memory(lanes[lane], instruction.space, address, 16, Access::kRead))[column];
    };
    results[matrix] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
  }
  return results;
}

// The types are those of a, b and c. Each four lanes hold a row of a in each register, a column of
// b, and two rows of c.
LaneResults multiply_fragments(Thread* lanes, int lane, const Instruction& instruction) {
  const Type type = instruction.types[0];
  check(type.bits == 16 && type.kind == instruction.types[1].kind, "not modelled");
  const auto element = [&](int operand, int item, int group, int k) -> double {
    const uint32_t pair = lanes[4 * group + k / 2].get(instruction.operands[operand].items[item]);
    return to_float(type.kind, pair >> k % 2 * 16 & 0xffff);
  };
  LaneResults results;
  for (int idx = 0; idx < 4; ++idx) {
    double sum = to_float(Float::kF32, lanes[lane].get(instruction.operands[3].items[idx]));
    for (int k = 0; k < 8; ++k) {
      sum += element(1, idx / 2, lane / 4, k) * element(2, 0, lane % 4 * 2 + idx % 2, k);
    }
    results[idx] = from_double(Float::kF32, sum);
  }
  return results;
}

LaneResults results_of(Thread* lanes, int lane, const Instruction& instruction) {
  if (instruction.op == Op::kLoadMatrix) return load_matrices(lanes, lane, instruction);
  if (instruction.op == Op::kMma) return multiply_fragments(lanes, lane, instruction);
  const auto& operands = instruction.operands;
  const Thread& thread = lanes[lane];
  check(uint32_t(thread.get(operands.back())) == ~0u,
        "a mask of less than the whole warp is not modelled");
  switch (instruction.op) {
    case Op::kElect:
      return {0, lane == 0};
    case Op::kShuffle:
      check(thread.get(operands[3]) == kWarpSize - 1, "not modelled");
      return {lanes[thread.get(operands[2]) % kWarpSize].get(operands[1]), true};
    case Op::kVote:
      return {std::all_of(lanes, lanes + kWarpSize,
                          [&](const Thread& other) { return other.get(operands[1]); })};
    default:
      return {};
  }
}

void exchange(Thread* lanes, const Instruction& instruction) {
  LaneResults results[kWarpSize];
  for (int lane = 0; lane < kWarpSize; ++lane) results[lane] = results_of(lanes, lane, instruction);
  if (instruction.op == Op::kSyncWarp) return;
  const Operand& to = instruction.operands[0];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    if (to.items.empty()) lanes[lane].set(to, results[lane][0]);
    for (size_t idx = 0; idx < to.items.size(); ++idx) {
      lanes[lane].set(to.items[idx], results[lane][idx]);
    }
  }
}

// False while the block's other warpgroups have not given up enough.
bool set_max_registers(Thread* warpgroup, const Instruction& instruction) {
  Block& block = *warpgroup->block;
  int& held = block.warps[warpgroup->idx / kWarpSize].registers;
  const int more = int(instruction.operands[0].constant) - held;
  check(instruction.has(kIncreases) ? more >= 0 : more <= 0, "setmaxnreg goes the wrong way");
  if (more > block.free_registers) return false;
  held += more;
  block.free_registers -= more;
  return true;
}

}  // namespace

Thread* gather(Thread& thread, int count) {
  Thread* first = &thread - thread.idx % count;
  thread.is_parked = true;
  for (int idx = count - 1; idx >= 0; --idx) {
    check(!first[idx].has_exited, "a collective instruction waits for a thread that has exited");
    if (!first[idx].is_parked || first[idx].pc != thread.pc) return nullptr;
  }
  return first;
}

void join_collective(Thread& thread, const Instruction& instruction) {
  const Op op = instruction.op;
  const int count = op == Op::kWgmma || op == Op::kSetMaxRegisters ? kWarpgroupSize : kWarpSize;
  Thread* first = gather(thread, count);
  if (!first) return;
  switch (op) {
    case Op::kSetMaxRegisters:
      if (set_max_registers(first, instruction)) break;
      thread.is_parked = false;  // It tries again for all.
      return;
    case Op::kWgmma:
      multiply(first, instruction);
      break;
    case Op::kWgmmaFence:
    case Op::kWgmmaCommit:
    case Op::kWgmmaWait:
      control_wgmma(first, instruction);
      break;
    default:
      exchange(first, instruction);
  }
  for (int idx = 0; idx < count; ++idx) first[idx].unpark();
}

}  // namespace executor
