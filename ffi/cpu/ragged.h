// The grouped products on a CPU. docs/cpu.md explains the method.
#pragma once

#include <cstdint>

#include "common/ragged_problem.h"
#include "common/scratch.h"
#include "cpu/threads.h"
#include "cpu/work.h"

namespace megamoe::cpu {

// Enough for every instruction set and any number of threads. They throw for a call they lack.
int64_t ragged_dot_scratch_bytes(const RaggedDot& problem);
int64_t ragged_outer_scratch_bytes(const RaggedOuter& problem);

void run_ragged_dot(const RaggedDot& problem, Scratch scratch, const InstructionSet& isa,
                    const Threads& threads);
void run_ragged_outer(const RaggedOuter& problem, Scratch scratch, const InstructionSet& isa,
                      const Threads& threads);

}  // namespace megamoe::cpu
