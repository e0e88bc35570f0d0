// An mbarrier's phase ends when all its arrivals and all its expected bytes have come.
#include "machine.h"

namespace executor {
namespace {

constexpr int kMbarrierLimit = 1 << 20;  // Of arrivals and of bytes.
constexpr int kNapRounds = 64;

}  // namespace

void Mbarrier::update(int arrivals, int more_bytes) {
  pending -= arrivals;
  pending_bytes += more_bytes;
  note_progress();
  check(pending >= 0, "more arrivals on an mbarrier than its count");
  check(std::abs(pending_bytes) < kMbarrierLimit, "an mbarrier's byte count is out of range");
  if (pending == 0 && pending_bytes == 0) {
    pending = expected;
    ++phase;
  }
}

Mbarrier& mbarrier_at(SharedPlace place) {
  check(place.block->alive, "an mbarrier of a block that has exited");
  const auto found = place.block->mbarriers.find(place.offset);
  check(found != place.block->mbarriers.end(), "an mbarrier that was not initialised");
  return found->second;
}

void use_mbarrier(Thread& thread, const Instruction& instruction) {
  const auto value = [&](int idx) { return thread.get(instruction.operands[idx]); };
  const auto place = [&](int idx) { return shared_place(thread, instruction.space, value(idx)); };
  switch (instruction.op) {
    case Op::kMbarrierInit: {
      const int count = value(1);
      const uint32_t offset = place(0).offset;
      check(count > 0 && count < kMbarrierLimit && offset % 8 == 0,
            "an mbarrier's count or alignment");
      thread.block->access_shared(offset, 8, Access::kWrite);
      thread.block->mbarriers[offset] = {count, count};
      return;
    }
    case Op::kMbarrierArrive: {
      const int amount = instruction.operands.size() > 2 ? value(2) : 1;
      Mbarrier& barrier = mbarrier_at(place(1));
      return instruction.has(kExpectsBytes) ? barrier.update(1, amount) : barrier.update(amount, 0);
    }
    case Op::kMbarrierExpect:
      return mbarrier_at(place(0)).update(0, value(1));
    default: {
      const Mbarrier& barrier = mbarrier_at(place(1));
      check(value(2) < 2, "a parity other than 0 or 1");
      const bool is_complete = barrier.phase % 2 != value(2);
      thread.set(instruction.operands[0], is_complete);
      if (is_complete) return;
      thread.watched = &barrier;
      thread.watched_phase = barrier.phase;
      thread.nap_until = now + kNapRounds;
    }
  }
}

}  // namespace executor
