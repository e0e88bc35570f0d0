// TMA and cp.async. A copy reads global memory at once, the earliest that it could, and lands after
// a random delay. Until then its destination is marked, so a wrong count or a lost wait is a fault.
#include <algorithm>
#include <array>
#include <cstring>

#include "machine.h"
#include "tensor_map.h"

namespace executor {
namespace {

uint64_t landing_time() {
  const bool is_slow = random_below(8) == 0;
  return now + 1 + random_below(is_slow ? 80 : 6);
}

TensorMap tensor_map_at(Thread& thread, const Operand& operand) {
  TensorMap map;
  std::memcpy(&map,
              access_memory(thread, Space::kGeneric, thread.get(operand), TensorMap::kAlignment,
                            Access::kRead),
              sizeof(map));
  check(map.magic == TensorMap::kMagic, "not a tensor map");
  check(map.rank == operand.items.size(), "a tensor map of another rank");
  return map;
}

// What lies outside the tensor reads as zero.
std::vector<uint8_t> read_box(Thread& thread, const TensorMap& map, const Operand& coordinates) {
  int64_t origin[TensorMap::kMaxRank] = {};
  uint32_t bytes = map.element_bytes;
  for (int axis = 0; axis < map.rank; ++axis) {
    origin[axis] = int32_t(thread.get(coordinates.items[axis]));
    bytes *= map.box[axis];
  }
  check(origin[0] * map.element_bytes % 16 == 0, "a TMA box must start at a multiple of 16 bytes");
  const int64_t first = std::max<int64_t>(origin[0], 0);
  const int64_t end = std::min<int64_t>(origin[0] + map.box[0], map.extents[0]);
  const uint32_t line_bytes = map.box[0] * map.element_bytes;
  std::vector<uint8_t> box(bytes);
  for (uint32_t line = 0; line < bytes / line_bytes; ++line) {
    const uint8_t* from = map.base + first * map.element_bytes;
    bool is_inside = first < end;
    for (uint32_t axis = 1, rest = line; axis < map.rank; rest /= map.box[axis++]) {
      const int64_t idx = origin[axis] + rest % map.box[axis];
      is_inside &= idx >= 0 && idx < int64_t(map.extents[axis]);
      from += idx * map.strides[axis];
    }
    if (!is_inside) continue;
    const size_t length = (end - first) * map.element_bytes;
    check(is_allocated(from, length), "TMA reads outside every allocation");
    std::memcpy(&box[line * line_bytes + (first - origin[0]) * map.element_bytes], from, length);
  }
  return box;
}

void start_tma(Thread& thread, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  const SharedPlace to = shared_place(thread, instruction.space, thread.get(operands[0]));
  const SharedPlace barrier = shared_place(thread, instruction.space, thread.get(operands[2]));
  check(to.offset % 128 == 0 && to.block == barrier.block,
        "a TMA box must be 128-byte aligned, in its mbarrier's block");
  const TensorMap map = tensor_map_at(thread, operands[1]);
  const std::vector<uint8_t> box = read_box(thread, map, operands[1]);
  const auto& blocks = thread.block->cluster->blocks;
  const uint16_t mask = instruction.has(kMulticast) ? thread.get(operands[3]) : 1 << to.block->rank;
  check(mask && mask >> blocks.size() == 0, "a multicast mask outside the cluster");
  for (Block* block : blocks) {
    if (!(mask >> block->rank & 1)) continue;
    mbarrier_at({block, barrier.offset});
    block->access_shared(to.offset, box.size(), Access::kWrite);
    block->writes.add(to.offset, box.size(), 1);
    at_time(landing_time(), [=] {
      for (uint32_t at = 0; at < box.size(); at += 16) {
        std::memcpy(&block->shared[swizzled(to.offset + at, map.swizzle_bytes)], &box[at], 16);
      }
      block->writes.add(to.offset, box.size(), -1);
      mbarrier_at({block, barrier.offset}).update(0, -int(box.size()));
    });
  }
}

// Keeps a thread's cp.async operations in order.
void after_earlier_copies(Thread& thread, std::function<void()> event) {
  ++thread.copies_in_flight;
  thread.last_copy_due = std::max(thread.last_copy_due, landing_time());
  at_time(thread.last_copy_due, [&thread, event] {
    event();
    --thread.copies_in_flight;
  });
}

void start_small_copy(Thread& thread, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  const uint64_t address = thread.get(operands[0]), source = thread.get(operands[1]);
  const uint32_t bytes = thread.get(operands[2]);
  const uint32_t read = operands.size() > 3 ? thread.get(operands[3]) : bytes;  // The rest is zero.
  check(operands.size() <= 4 && (read == 0 || read == bytes), "not modelled");
  const SharedPlace place = shared_place(thread, instruction.space, address);
  uint8_t* to = access_memory(thread, instruction.space, address, bytes, Access::kWrite);
  std::array<uint8_t, 16> data = {};
  if (read)
    std::memcpy(&data, access_memory(thread, Space::kGlobal, source, bytes, Access::kRead), bytes);
  place.block->writes.add(place.offset, bytes, 1);
  after_earlier_copies(thread, [=] {
    std::memcpy(to, &data, bytes);
    place.block->writes.add(place.offset, bytes, -1);
  });
}

}  // namespace

void start_copy(Thread& thread, const Instruction& instruction) {
  const Operand& first = instruction.operands[0];
  switch (instruction.op) {
    case Op::kTma:
      return start_tma(thread, instruction);
    case Op::kCopy:
      return start_small_copy(thread, instruction);
    case Op::kCopyArrive: {
      const SharedPlace place = shared_place(thread, instruction.space, thread.get(first));
      return after_earlier_copies(thread, [=] { mbarrier_at(place).update(1, 0); });
    }
    default:
      tensor_map_at(thread, first);  // A prefetch needs only a sound map.
  }
}

}  // namespace executor
