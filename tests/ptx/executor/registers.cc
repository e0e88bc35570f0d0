// Lets registers share a place. PTX has tens of thousands, too many for the threads of 132 blocks.
#include <map>

#include "program.h"

namespace executor {
namespace {

struct Lifetime {
  int first = -1, last = -1;
  bool starts_written = false;
};

// Calls `visit(operand, pc, is_written)`, for an instruction's sources before its result.
template <class Visit>
void for_each_register(Kernel& kernel, Visit visit) {
  for (int pc = 0; pc < int(kernel.code.size()); ++pc) {
    Instruction& instruction = kernel.code[pc];
    const bool always_writes = instruction.guard.reg == 0 &&
                               (is_arithmetic(instruction.op) || instruction.op == Op::kLoad);
    visit(instruction.guard, pc, false);
    for (int idx = instruction.operands.size() - 1; idx >= 0; --idx) {
      Operand& operand = instruction.operands[idx];
      visit(operand, pc, always_writes && idx == 0);
      for (Operand& item : operand.items) visit(item, pc, always_writes && idx == 0);
    }
  }
}

}  // namespace

// One may share if its first mention writes it, and no branch from before that leads into its life.
void share_registers(Kernel& kernel) {
  std::vector<Lifetime> lifetimes(kernel.num_registers);
  for_each_register(kernel, [&](Operand& operand, int pc, bool is_written) {
    Lifetime& life = lifetimes[operand.reg];
    if (life.first < 0) life = {pc, pc, is_written};
    life.last = pc;
  });
  std::multimap<int, int> sources_by_target;
  for (size_t pc = 0; pc < kernel.code.size(); ++pc) {
    if (kernel.code[pc].op == Op::kBranch) sources_by_target.emplace(kernel.code[pc].target, pc);
  }

  // Registers were numbered in the order of their first mention.
  std::vector<uint32_t> places(lifetimes.size());
  std::multimap<int, uint32_t> free_after;
  kernel.num_registers = 0;
  for (size_t reg = 0; reg < lifetimes.size(); ++reg) {
    Lifetime life = lifetimes[reg];
    bool shares = life.starts_written && reg >= std::size(kSpecialRegisters);
    for (auto branch = sources_by_target.upper_bound(life.first);
         shares && branch != sources_by_target.end() && branch->first <= life.last; ++branch) {
      shares = branch->second > life.first;
      life.last = std::max(life.last, branch->second);
    }
    const bool reuses = shares && !free_after.empty() && free_after.begin()->first < life.first;
    places[reg] = reuses ? free_after.extract(free_after.begin()).mapped() : kernel.num_registers++;
    if (shares) free_after.emplace(life.last, places[reg]);
  }
  for_each_register(kernel,
                    [&](Operand& operand, int, bool) { operand.reg = places[operand.reg]; });
}

}  // namespace executor
