// The kernel's argument, which launch.cc fills, and the timeline that it may give back.
#pragma once

#include "gpu/moe/layer.h"
#include "hardware.h"

namespace megamoe {

inline constexpr int kTimelineBlocks = 144;
inline constexpr int kTimelineWarps = 12;

// [blocks, warps, events_per_warp] of {phase, detail, nanoseconds low, high}. Phase 0 is unused.
struct TimelineBuffer {
  hw::Bytes16* events;
  int events_per_warp;
};

namespace moe {

// Weights that lie depth first come in boxes of this many elements each way.
inline constexpr int kSquareBox = 64;

// The named barrier on which the math warps wait for each other.
inline constexpr int kMathBarrier = 1;

// With boxes of a whole tile, and of kFewRows.
struct RowMaps {
  hw::TensorMap whole, few;
};

struct StackMaps {
  hw::TensorMap gate, up, down;  // Without a gate, the first is up's too.
  RowMaps intermediates;
};

// The phases of a timeline, from 1, and their names.
enum Phase {
  kPublish = 1,
  kMeet,
  kRoute,
  kDispatch,
  kWait,
  kGateUp,
  kDown,
  kLow,
  kEpilogue,
  kCombine,
  kDone
};
inline constexpr const char* kPhaseNames[] = {"",         "publish",  "meet",        "route",
                                              "dispatch", "wait",     "gate and up", "down",
                                              "low rows", "epilogue", "combine",     "done"};

struct Params : Layer {
  RowMaps pool_maps;
  StackMaps maps[2];
  TimelineBuffer timeline;
};

}  // namespace moe
}  // namespace megamoe
