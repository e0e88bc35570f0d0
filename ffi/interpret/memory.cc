#include "interpret/memory.h"

#include <cstring>

#include "interpret/machine.h"

namespace megamoe::interpret {
namespace {

// History takes six times the memory that it describes, so huge buffers get only their bounds
// checked.
constexpr size_t kMaxHistoryBytes = size_t{1} << 30;

}  // namespace

Region::Region(std::string name, const void* data, size_t bytes, Kind kind)
    : name_(std::move(name)), begin_(uintptr_t(data)), bytes_(bytes), kind_(kind) {}

std::string Region::describe(const void* address) const {
  return concat("byte ", offset_of(address), " of ", name_);
}

AccessHistory* Region::history(const void* address) {
  if (!writable() || bytes_ > kMaxHistoryBytes) return nullptr;
  if (!history_) {
    history_.reset(static_cast<AccessHistory*>(std::calloc(bytes_ / 4 + 1, sizeof(AccessHistory))));
    if (!history_) throw std::bad_alloc();
  }
  return history_.get() + offset_of(address) / 4;
}

void Region::forget_flags(const void* address, size_t bytes) {
  std::erase_if(flags_, [&](auto& entry) { return entry.first - offset_of(address) < bytes; });
}

uint32_t History::warp_id(int rank, int block, int warp) {
  const auto [entry, added] = ids_.try_emplace({rank, block, warp}, places_.size());
  if (added) places_.push_back(entry->first);
  return entry->second;
}

std::string History::describe(uint32_t warp_id) const {
  const auto [rank, block, warp] = places_[warp_id];
  return concat("rank ", rank, " block ", block, " warp ", warp);
}

Region& find_region(const void* address, size_t bytes) {
  Thread& thread = current();
  if (thread.last_region && thread.last_region->contains(address, bytes))
    return *thread.last_region;
  for (auto* regions : {&thread.rank().regions, &machine().history().workspaces}) {
    for (Region& region : *regions) {
      if (region.contains(address, bytes)) return *(thread.last_region = &region);
    }
  }
  fail("accesses ", bytes, " bytes out of bounds, at ", address);
}

void check_access(const void* address, size_t bytes, size_t alignment, Access access) {
  if (uintptr_t(address) % alignment) fail("misaligned access of ", bytes, " bytes at ", address);
  Region& region = find_region(address, bytes);
  if (access == Access::kWrite && !region.writable()) fail("writes to ", region.name());
  if (access == Access::kConstantRead && region.writable()) {
    fail("reads ", region.name(), " through the non-coherent cache");
  }
  AccessHistory* words = region.history(address);
  if (!words) return;
  const Thread& thread = current();
  const bool writes = access == Access::kWrite;
  if (!writes && words->reads.last == thread.observer.now)
    machine().note_idle("reading global memory");
  for (AccessHistory* word = words; word < words + (bytes + 3) / 4; ++word) {
    if (const Moment* other = word->note(thread.observer, writes)) {
      fail_race(writes, region.describe(address), other == &word->write ? "write" : "read", *other);
    }
    if (access == Access::kTmaRead && !thread.seen_at_proxy_fence.includes(word->write)) {
      fail("TMA reads ", region.describe(address), " with no proxy fence since the store by ",
           describe(word->write));
    }
  }
}

void read(void* value, const void* global, size_t bytes, bool constant) {
  check_access(global, bytes, bytes, constant ? Access::kConstantRead : Access::kRead);
  std::memcpy(value, global, bytes);
}

void write(void* global, const void* value, size_t bytes) {
  check_access(global, bytes, bytes, Access::kWrite);
  std::memcpy(global, value, bytes);
  machine().note_progress();
}

}  // namespace megamoe::interpret

namespace megamoe::hw {

void fence_proxy_global() {
  interpret::Thread& thread = interpret::current();
  thread.seen_at_proxy_fence = thread.observer.release();
}

}  // namespace megamoe::hw
