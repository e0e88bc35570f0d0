// The kernel's argument, which launch.cc fills.
#pragma once

#include "gpu/moe/layer.h"
#include "gpu/timeline_buffer.h"
#include "hardware.h"

namespace megamoe::moe {

// Weights that lie depth first come in boxes of this many elements each way.
inline constexpr int kSquareBox = 64;

// The named barrier on which the math warps wait for each other.
inline constexpr int kMathBarrier = 1;

// With boxes of a whole tile, and of kFewRows.
struct RowMaps {
  hw::TensorMap whole, few;
};

struct StackMaps {
  hw::TensorMap gate, up, down;
  RowMaps intermediates;
};

struct Params : Layer {
  RowMaps pool_maps;
  StackMaps maps[2];
  TimelineBuffer timeline;
};

}  // namespace megamoe::moe
