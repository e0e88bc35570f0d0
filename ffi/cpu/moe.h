// The mixture-of-experts layer on a CPU. docs/cpu.md explains the method.
#pragma once

#include <cstdint>

#include "common/moe_problem.h"
#include "common/scratch.h"
#include "cpu/threads.h"
#include "cpu/work.h"

namespace megamoe::cpu {

// Enough for every instruction set and any number of threads. Throws for a format that it lacks.
int64_t moe_scratch_bytes(const MoeProblem& problem);

void run_moe(const MoeProblem& problem, Scratch scratch, const InstructionSet& isa,
             const Threads& threads);

}  // namespace megamoe::cpu
