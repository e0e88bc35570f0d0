// A stack of weight matrices, as its user holds it. No kernel repacks one.
#pragma once

#include "common/arithmetic.h"
#include "common/dtype.h"

namespace megamoe {

// The fewest weights along the depth that share a scale, but for NVFP4's.
inline constexpr int kMinGroup = 32, kNvfp4Group = 16;

// A column is one output channel: `depth` weights. A weight's value is its code, less its zero
// point, times its scale and its matrix's outer scale.
struct Weights {
  const void* codes;   // [matrices, columns, depth], or [matrices, depth, columns] if `depth_first`
  const void* scales;  // [matrices, column_blocks(), groups()]; null for float weights
  Dtype dtype, scale_dtype;  // Scales are f32, bf16, f16 or e8m0; NVFP4's are e4m3.
  int columns, depth;
  int block_columns;  // That share a scale: 1, or 128 with f32 scales.
  int group;          // The same along the depth: a power of two, which may exceed the depth.
  bool depth_first;   // Then the scales lie so too. In the expert layer, only for floats.
  // Of the codes' type, and shaped as the scales; or null. Only for integers whose columns each
  // have their own scales.
  const void* zero_points;
  const float* outer_scales;  // [matrices] for NVFP4, and otherwise null

  constexpr int column_blocks() const { return ceil_div(columns, block_columns); }
  constexpr int groups() const { return ceil_div(depth, group); }

  constexpr bool is_block_fp8() const {
    return dtype == Dtype::kE4m3 && scale_dtype == Dtype::kF32 &&
           column_blocks() == ceil_div(columns, kScaleBlock) &&
           groups() == ceil_div(depth, kScaleBlock);
  }
};

}  // namespace megamoe
