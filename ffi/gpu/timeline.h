// An optional record of when each warp began each phase. Switched off, it compiles to nothing.
#pragma once

#include "gpu/timeline_buffer.h"
#include "hardware.h"

namespace megamoe {

template <bool kOn>
class Timeline {
 public:
  DEVICE explicit Timeline(const TimelineBuffer& buffer) : buffer_(buffer) {}

  // A phase lasts until the warp's next one. Events beyond the buffer are dropped.
  DEVICE void begin(int phase, int detail = 0) {
    if constexpr (kOn) {
      if (hw::lane_idx() != 0 || count_ == buffer_.events_per_warp) return;
      const int warp = hw::from_here_on(hw::thread_idx()) / hw::kWarpSize;
      const int track = hw::block_idx() * kTimelineWarps + warp;
      const uint64_t now = hw::now_ns();
      hw::store(buffer_.events + int64_t{track} * buffer_.events_per_warp + count_++,
                hw::Bytes16{uint32_t(phase), uint32_t(detail), uint32_t(now), uint32_t(now >> 32)});
    }
  }

 private:
  const TimelineBuffer& buffer_;
  int count_ = 0;
};

}  // namespace megamoe
