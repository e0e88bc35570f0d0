// The matmul on a CPU. docs/cpu.md explains the method.
#pragma once

#include <cstdint>
#include <vector>

#include "common/scratch.h"
#include "cpu/matmul_problem.h"
#include "cpu/threads.h"
#include "cpu/work.h"

namespace megamoe::cpu {

// Enough for every instruction set and any number of threads. Throws for a format that it lacks.
int64_t matmul_scratch_bytes(const MatmulProblem& problem);

void run_matmul(const MatmulProblem& problem, Scratch scratch, const InstructionSet& isa,
                const Threads& threads);

// Writes only the rows of `groups`, which follow one another from row 0.
void run_grouped_matmul(const MatmulProblem& problem, const std::vector<Group>& groups,
                        Scratch scratch, const InstructionSet& isa, const Threads& threads);

}  // namespace megamoe::cpu
