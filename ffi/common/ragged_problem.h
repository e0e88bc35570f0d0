// One grouped product, as every native kernel receives it.
#pragma once

#include <cstdint>

#include "common/weights.h"

namespace megamoe {

inline constexpr int kMaxRaggedRows = 1 << 29;

// Runs of consecutive rows, from row 0. A negative size counts as 0, and the groups end with the
// rows.
struct Groups {
  const int32_t* sizes;  // [count]
  int count, num_rows;
};

// A dense [rows, width] in bf16, f16 or f32; or in e4m3 or int8, with scales.
struct RaggedRows {
  const void* values;
  Dtype dtype;
  const float* scales;  // [rows, ceil(width / 128)], or null
  int width;
};

// out[rows of g] = lhs[rows of g] times matrix g. Rows past the last group are zero.
struct RaggedDot {
  Groups groups;
  RaggedRows lhs;
  // Each matrix is [rhs.columns, rhs.depth] in memory, and has its scales in groups along the
  // second.
  Weights rhs;
  bool transpose_rhs;    // Whether the product sums over that second axis, and not over the first.
  const int32_t* layer;  // One index into rhs, [layers, groups, ...]. Kernels clamp it.
  int num_layers;
  void* out;  // [rows, out_width()]
  Dtype out_dtype;

  constexpr int out_width() const { return transpose_rhs ? rhs.columns : rhs.depth; }
};

// out[g] = lhs[rows of g]^T times rhs[rows of g], which is zero for an empty group. No other row
// has any effect. Both operands have the same float dtype.
struct RaggedOuter {
  Groups groups;
  RaggedRows lhs, rhs;
  void* out;  // [groups, lhs.width, rhs.width]
  Dtype out_dtype;
};

}  // namespace megamoe
