// The kernel's argument, which launch.cu fills.
#pragma once

#include "common/ragged_problem.h"
#include "hardware.h"

namespace megamoe::ragged {

inline constexpr int kMaxGroups = 1024;

// The second operand comes in square boxes of this many elements, however it lies. So does the
// first one of an outer product.
inline constexpr int kBoxSide = 64;

// As `Product` in jax_megamoe/ragged/operands.py.
enum class Kind {
  kDot,            // [m, k] by [k, n]
  kDotTransposed,  // [m, k] by [n, k]
  kOuter,          // [m, k] by [m, n], within each group
};

struct Params {
  hw::TensorMap lhs_map, rhs_map;
  Kind kind;
  Groups groups;
  RaggedRows lhs;
  Weights weights;       // Not for an outer product.
  const int32_t* layer;  // Likewise
  int num_layers;
  int num_steps;  // Likewise: an outer product has as many as its group's rows need.
  void* out;
  Dtype out_dtype;
  int out_width;
};

}  // namespace megamoe::ragged
