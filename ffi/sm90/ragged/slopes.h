// The activations of gpu/moe/activations.h, with their derivatives.
#pragma once

#include "gpu/moe/activations.h"

namespace megamoe::ragged {

struct Slopes {
  float value, along_gate, along_up;
};

// Of min(value, limit). At the limit JAX takes the mean of both sides.
DEVICE float slope_below(float value, float limit) {
  return value < limit ? 1.0f : value == limit ? 0.5f : 0.0f;
}

// Calls body(function), where function(gate, up) gives Slopes.
template <class Body>
DEVICE void with_slopes(const Activation& activation, Body&& body) {
  using moe::kLog2E, moe::sigmoid;
  if (activation.kind == Activation::kSwiGlu) {
    const float limit = activation.limit, alpha = activation.alpha;
    const auto unclamped = [&](float g, float up) -> Slopes {
      const float s = sigmoid(alpha * kLog2E, g), gated = g * s, u = up + activation.up_offset;
      return {gated * u, fmaf(alpha * gated, 1 - s, s) * u, gated};
    };
    // The clamps are almost half the work, and most models have none.
    if (limit == INFINITY) return body(unclamped);
    body([&](float gate, float up) -> Slopes {
      const Slopes inside =
          unclamped(hw::min_nan(gate, limit), hw::max_nan(hw::min_nan(up, limit), -limit));
      return {inside.value, inside.along_gate * slope_below(gate, limit),
              inside.along_up * slope_below(fabsf(up), limit)};
    });
  } else if (activation.kind == Activation::kGeGlu) {
    constexpr float kSlope = 2 * 0.7978845608028654f, kCubic = 0.044715f;
    body([&](float g, float u) -> Slopes {
      const float s = sigmoid(kSlope * kLog2E, fmaf(kCubic * g * g, g, g)), gated = g * s;
      const float inner_slope = fmaf(3 * kSlope * kCubic * g, g, kSlope);
      return {gated * u, fmaf(gated * (1 - s), inner_slope, s) * u, gated};
    });
  } else if (activation.kind == Activation::kSiTu) {
    const float gate_slope = hw::fast_reciprocal(activation.gate_beta);
    const float up_slope = hw::fast_reciprocal(activation.up_beta);
    body([&](float gate, float up) -> Slopes {
      const float g = tanhf(gate * gate_slope), u = tanhf(up * up_slope), s = sigmoid(kLog2E, gate);
      const float gated = activation.gate_beta * g * s, capped_up = activation.up_beta * u;
      const float slope = fmaf(gated, 1 - s, fmaf(-g, g, 1) * s);
      return {gated * capped_up, slope * capped_up, gated * fmaf(-u, u, 1)};
    });
  } else if (activation.kind == Activation::kRelu2) {
    body([](float, float up) -> Slopes {
      const float u = hw::max_nan(up, 0);
      return {u * u, 0, 2 * u};
    });
  } else {
    hw::trap();
  }
}

}  // namespace megamoe::ragged
