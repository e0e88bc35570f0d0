// One call of the matmul on a CPU: y = x @ w + addend.
#pragma once

#include <cstdint>

#include "common/weights.h"

namespace megamoe::cpu {

inline constexpr int kMaxMatmulWidth = 1 << 24;

struct MatmulProblem {
  int num_rows;
  const void* x;          // [rows, w.depth]
  Dtype x_dtype;          // f16, bf16 or f32; with scales, also e4m3 or int8
  const float* x_scales;  // [rows, ceil(w.depth / 128)], or null
  Weights w;              // One matrix, or a stack for groups to choose from.
  const float* addend;    // [rows, w.columns], or null
  int64_t addend_stride;  // 0 where one row serves all.
  void* y;                // [rows, w.columns]
  Dtype y_dtype;          // Also int32, for the exact product of 8-bit integers, with scales of 1.
  // Null, or floats of another depth whose product is added. It has only x, x_scale and w.
  const MatmulProblem* update;
  float x_scale = 1;  // Of all rows, where there are no x_scales.
};

// Consecutive rows that have one matrix.
struct Group {
  int first_row, rows;
  int64_t matrix_idx;
};

}  // namespace megamoe::cpu
