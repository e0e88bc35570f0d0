// The grouped products on a CPU. docs/cpu.md explains the method.
#pragma once

#include <cstdint>

#include "common/ragged_problem.h"
#include "common/scratch.h"
#include "cpu/threads.h"
#include "cpu/work.h"

namespace megamoe::cpu {

// Each group's rows also gain `scale` times `low` times its factor, before they are rounded.
struct UpdatedDot : RaggedDot {
  RaggedRows low;   // Floats. Without an update, its width is 0.
  Weights factors;  // [groups, out_width(), low.width], in the dtype of `low`
  float scale;
};

// out[i] = rows[indices[i]]. Indices are clamped.
struct TakeRows {
  const uint8_t* rows;
  const int32_t* indices;
  uint8_t* out;
  int num_rows, num_indices, row_bytes;
  int room;  // Scratch that it asks for and leaves untouched.
};

// Enough for every instruction set and any number of threads. They throw for a call they lack.
int64_t ragged_dot_scratch_bytes(const UpdatedDot& problem);
int64_t ragged_outer_scratch_bytes(const RaggedOuter& problem);
inline int64_t take_rows_scratch_bytes(const TakeRows& problem) { return problem.room; }

void run_take_rows(const TakeRows& problem, Scratch, const InstructionSet&, const Threads& threads);
void run_ragged_dot(const UpdatedDot& problem, Scratch scratch, const InstructionSet& isa,
                    const Threads& threads);
void run_ragged_outer(const RaggedOuter& problem, Scratch scratch, const InstructionSet& isa,
                      const Threads& threads);

}  // namespace megamoe::cpu
