// The activations, on values in registers.
#pragma once

#include "common/moe_problem.h"
#include "hardware.h"

namespace megamoe::moe {

inline constexpr float kLog2E = 1.4426950408889634f;

// sigmoid(slope * value), with log2(e) already folded into the slope.
DEVICE float sigmoid(float slope_log2, float value) {
  return hw::fast_reciprocal(1.0f + hw::fast_exp2(-slope_log2 * value));
}

// Leaves the intermediate in `gate`. Columns past the edge hold zeros, which every activation
// keeps.
template <int kValues>
DEVICE void activate(float (&gate)[kValues], const float (&up)[kValues],
                     const Activation& activation) {
  const auto apply = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) gate[i] = function(gate[i], up[i]);
  };
  if (activation.kind == Activation::kSwiGlu) {
    const float limit = activation.limit, slope = activation.alpha * kLog2E;
    apply([&](float g, float u) {
      g = hw::min_nan(g, limit);
      u = hw::max_nan(hw::min_nan(u, limit), -limit);
      return g * sigmoid(slope, g) * (u + activation.up_offset);
    });
  } else if (activation.kind == Activation::kGeGlu) {
    // (1 + tanh(z)) / 2 is sigmoid(2z).
    constexpr float kSlope = 2 * 0.7978845608028654f * kLog2E;
    apply([&](float g, float u) { return g * sigmoid(kSlope, fmaf(0.044715f * g * g, g, g)) * u; });
  } else if (activation.kind == Activation::kSiTu) {
    const float gate_slope = hw::fast_reciprocal(activation.gate_beta);
    const float up_slope = hw::fast_reciprocal(activation.up_beta);
    apply([&](float g, float u) {
      const float capped_gate = activation.gate_beta * tanhf(g * gate_slope);
      return capped_gate * sigmoid(kLog2E, g) * (activation.up_beta * tanhf(u * up_slope));
    });
  } else {
    hw::trap();
  }
}

// ReLU2, which has no gate.
template <int kValues>
DEVICE void square_positives(float (&up)[kValues]) {
#pragma unroll
  for (float& value : up) {
    const float positive = hw::max_nan(value, 0);
    value = positive * positive;
  }
}

}  // namespace megamoe::moe
