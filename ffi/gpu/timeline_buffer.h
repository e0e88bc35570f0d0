// Where a kernel's Timeline goes.
#pragma once

#include "hardware.h"

namespace megamoe {

inline constexpr int kTimelineBlocks = 144;
inline constexpr int kTimelineWarps = 12;

// [blocks, warps, events_per_warp] of {phase, detail, nanoseconds low, high}. Phase 0 is unused.
struct TimelineBuffer {
  hw::Bytes16* events;
  int events_per_warp;
};

}  // namespace megamoe
