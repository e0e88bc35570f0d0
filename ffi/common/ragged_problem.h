// One grouped product, as every native kernel receives it.
#pragma once

#include <cstdint>

#include "common/moe_problem.h"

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
  // If not null, row i is row indices[i] of `values` and `scales`, which then have `num_tokens`
  // rows. Kernels clamp an index.
  const int32_t* indices;
  int num_tokens;
};

// Adds `scale` times `low` times its group's factor, transposed. Both have one float dtype.
struct RaggedUpdate {
  RaggedRows low;   // [rows, rank], never gathered. Without an update the rank is 0.
  Weights factors;  // [groups, out_width(), rank]
  float scale;
};

// Takes the product, which is the gradient of an expert's intermediate before its routing weight,
// back through the activation. jax_megamoe/ragged/activation.py has the formulas. `out` becomes
// up's gradient. The arrays without a type have the shape and dtype of `out`.
struct ActivationGradient {
  Activation activation;
  Dtype rows;             // What the intermediate is rounded to: out_dtype, e4m3 or int8.
  const void *gate, *up;  // `up` is null for a plain product, and `gate` if there is no gate.
  const float* weights;   // [rows]
  void* dgate;
  void* intermediate;  // Times the routing weight; or null.
  float* dweights;     // [ceil(out_width() / 128), rows]: the part of each 128 columns
};

// out[rows of g] = lhs[rows of g] times matrix g. Rows past the last group are zero in every
// result, whatever the operands hold there.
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
  // One more product in the same sum, unless its pointers are null. Its operands differ from lhs
  // and rhs only in their addresses. Then both lhs are floats, and neither is gathered.
  RaggedRows second_lhs;
  Weights second_rhs;
  RaggedUpdate update;
  ActivationGradient through;  // Only where lhs has out_dtype, and there is no second product.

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
