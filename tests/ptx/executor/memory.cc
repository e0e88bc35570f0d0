// Allocations, address spaces, and ordinary accesses to them.
#include <cstring>

#include "machine.h"

namespace executor {
namespace {

std::map<const uint8_t*, size_t, std::greater<>> allocations;

}  // namespace

void* allocate(size_t bytes) {
  // With a gap after it, so that an overrun does not land in the next.
  constexpr size_t kAlignment = 256, kGap = 4096;
  void* data = std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment + kGap);
  allocations[static_cast<uint8_t*>(data)] = bytes;
  return std::memset(data, 0xff, bytes);
}

bool is_allocated(const void* address, size_t bytes) {
  const auto* first = static_cast<const uint8_t*>(address);
  const auto found = allocations.lower_bound(first);
  return found != allocations.end() && size_t(first - found->first) + bytes <= found->second;
}

void free_all() {
  for (const auto& [data, bytes] : allocations) std::free(const_cast<uint8_t*>(data));
  allocations.clear();
}

uint8_t* Block::access_shared(uint32_t offset, uint32_t bytes, Access access) {
  check(offset >= kSharedStart && offset + bytes <= shared.size(),
        "an access outside shared memory");
  for (uint32_t word = offset / 4; word <= (offset + bytes - 1) / 4; ++word) {
    check(!writes.counts[word], "shared memory is touched while a copy to it is in flight");
    check(access == Access::kRead || !reads.counts[word],
          "shared memory is written while a wgmma may read it");
  }
  return &shared[offset];
}

uint64_t generic_window(Space space) {
  if (space == Space::kGlobal) return 0;
  return uint64_t(space == Space::kCluster ? Space::kShared : space) << kSpaceShift;
}

SharedPlace shared_place(Thread& thread, Space space, uint64_t address) {
  check(space != Space::kGeneric || Space(address >> kSpaceShift) == Space::kShared,
        "not a shared address");
  const auto& blocks = thread.block->cluster->blocks;
  const uint32_t rank = uint32_t(address) >> kRankShift;
  check(rank < blocks.size(), "a shared address outside the cluster");
  check(space == Space::kCluster || blocks[rank] == thread.block,
        "a shared::cta address of another block");
  return {blocks[rank], uint32_t(low_bits(address, kRankShift))};
}

uint8_t* access_memory(Thread& thread, Space space, uint64_t address, uint32_t bytes,
                       Access access) {
  check(address % bytes == 0, "a misaligned access");
  if (space == Space::kGeneric) {
    space = Space(address >> kSpaceShift);
    address = low_bits(address, kSpaceShift);
  }
  if (space == Space::kShared || space == Space::kCluster) {
    const SharedPlace place = shared_place(thread, space, address);
    return place.block->access_shared(place.offset, bytes, access);
  }
  if (space == Space::kParam || space == Space::kLocal) {
    const auto& all = space == Space::kParam ? thread.block->launch->params : thread.local;
    check(address < all.size() && address + bytes <= all.size(),
          "an access outside the parameters or the stack");
    return const_cast<uint8_t*>(&all[address]);
  }
  auto* global = reinterpret_cast<uint8_t*>(address);
  check(space <= Space::kGlobal && is_allocated(global, bytes),
        "an access outside every allocation");
  return global;
}

void load_or_store(Thread& thread, const Instruction& instruction) {
  const bool stores = instruction.op == Op::kStore;
  const Operand &data = instruction.operands[stores], &address = instruction.operands[!stores];
  const int bytes = instruction.types[0].bits / 8, count = std::max<int>(data.items.size(), 1);
  uint8_t* at = access_memory(thread, instruction.space, thread.get(address), bytes * count,
                              stores ? Access::kWrite : Access::kRead);
  for (int idx = 0; idx < count; ++idx, at += bytes) {
    const Operand& element = data.items.empty() ? data : data.items[idx];
    uint64_t value = stores ? thread.get(element) : 0;
    if (stores) {
      std::memcpy(at, &value, bytes);
      note_progress();
    } else {
      std::memcpy(&value, at, bytes);
      thread.set(element, extend(value, instruction.types[0]));
    }
  }
}

void add_atomically(Thread& thread, const Instruction& instruction) {
  check(instruction.types[0].bits == 32 && !instruction.types[0].is_float(), "not modelled");
  const bool returns = instruction.op == Op::kAtom;
  const uint64_t address = thread.get(instruction.operands[returns]);
  auto& word = *reinterpret_cast<uint32_t*>(
      access_memory(thread, instruction.space, address, 4, Access::kWrite));
  const uint32_t before = word;
  word += thread.get(instruction.operands.back());
  note_progress();
  if (returns) thread.set(instruction.operands[0], before);
}

}  // namespace executor
