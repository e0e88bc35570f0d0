// The global memory that a kernel may touch, and what is remembered about it.
#pragma once

#include <cstdlib>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "interpret/ordering.h"

namespace megamoe::interpret {

// A flag or counter.
struct Flag {
  Clock released;  // What it hands to whoever acquires it.
  uint64_t version = 0;

  std::optional<int> last_rank;
  bool leaves_its_gpu = false;
  std::optional<Moment> use_at_gpu_scope;
};

class Region {
 public:
  enum Kind { kReadOnly, kWritable, kOnHost };
  Region(std::string name, const void* data, size_t bytes, Kind kind);

  const std::string& name() const { return name_; }
  std::string describe(const void* address) const;
  bool writable() const { return kind_ != kReadOnly; }
  bool on_host() const { return kind_ == kOnHost; }
  size_t offset_of(const void* address) const { return uintptr_t(address) - begin_; }
  bool contains(const void* address, size_t bytes) const {
    return offset_of(address) <= bytes_ && bytes <= bytes_ - offset_of(address);
  }

  // One for every four bytes. Null where no history is kept.
  AccessHistory* history(const void* address);
  Flag& flag(const void* address) { return flags_[offset_of(address)]; }
  void forget_flags(const void* address, size_t bytes);

 private:
  std::string name_;
  uintptr_t begin_;
  size_t bytes_;
  Kind kind_;
  std::unique_ptr<AccessHistory, decltype(&std::free)> history_{nullptr, std::free};
  std::unordered_map<size_t, Flag> flags_;
};

// What outlasts a call: the ranks' workspaces, and what each rank has seen of the others. Ranks
// are not ordered between calls, so a hazard from one call to the next is caught as well.
struct History {
  std::vector<Region> workspaces;
  std::map<int, Clock> rank_clocks;

  // A warp has the same number in every call.
  uint32_t warp_id(int rank, int block, int warp);
  std::string describe(uint32_t warp_id) const;

 private:
  using Place = std::tuple<int, int, int>;
  std::map<Place, uint32_t> ids_;
  std::vector<Place> places_;
};

// Fails unless the running thread may touch these bytes.
Region& find_region(const void* address, size_t bytes);

// Checks an access by the running thread against the bounds and against earlier accesses.
enum class Access { kRead, kConstantRead, kTmaRead, kWrite };
void check_access(const void* address, size_t bytes, size_t alignment, Access access);

}  // namespace megamoe::interpret
