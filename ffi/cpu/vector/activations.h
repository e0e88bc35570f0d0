// The activations and their derivatives, to within a few units in the last place of f32.
#pragma once

#include <cmath>

#include "cpu/vector/bundle.h"
#include "cpu/vector/rows.h"

namespace megamoe::cpu {
namespace {

// exp(x) is power * (1 + excess). Apart, the two also give exp(x) - 1 without cancellation.
struct Exponential {
  Bundle power, excess;
};

MEGAMOE_INLINE Exponential exponential(Bundle x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  // At these ends the power becomes 0 and infinity.
  x = clamp(x, -88, 89);
  const Bundle shifted = x * kLog2E + kRounder, whole = shifted - kRounder;
  const Bundle rest = x - whole * kLn2High - whole * kLn2Low;
  Bundle series = 1.0f / 5040;
  MEGAMOE_UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1.0f}) {
    series = series * rest + term;
  }
  return {each([](Floats x) { return Floats((Bits(x) + 127) << 23); }, shifted), series * rest};
}

MEGAMOE_INLINE Bundle sigmoid(Bundle x) {
  const auto [power, excess] = exponential(0 - x);
  return 1.0f / (1.0f + power * (1.0f + excess));
}

MEGAMOE_INLINE Bundle tanh(Bundle x) {
  const auto [power, excess] = exponential(2.0f * clamp(x, -10, 10));
  const Bundle less_one = power * excess + (power - 1.0f);
  return less_one / (less_one + 2.0f);
}

// A function of one input, at a point. Every activation is one of gate times one of up.
struct Curve {
  Bundle value, slope;

  MEGAMOE_INLINE Curve operator*(Curve other) const {
    return {value * other.value, slope * other.value + value * other.slope};
  }
};

MEGAMOE_INLINE Curve identity(Bundle x) { return {x, 1}; }

MEGAMOE_INLINE Curve sigmoid(Curve x) {
  const Bundle value = sigmoid(x.value);
  return {value, value * (1.0f - value) * x.slope};
}

MEGAMOE_INLINE Curve soft_clip(Bundle x, float limit) {
  const Bundle unit = tanh(x / limit);
  return {limit * unit, 1.0f - unit * unit};
}

// At either end JAX gives it a slope of a half.
MEGAMOE_INLINE Curve clamped(Bundle x, float least, float most) {
  if (most == INFINITY) return identity(x);  // No limit was given.
  const auto slope = [=](Floats x) {
    const Floats margin = x - least < most - x ? x - least : most - x;
    return margin > 0 ? splat(1) : margin == 0 ? splat(0.5) : Floats{};
  };
  return {clamp(x, least, most), each(slope, x)};
}

struct Curves {
  Curve of_gate, of_up;
};

// The compiler drops the slopes where they are not used.
MEGAMOE_INLINE Curves curves_of(const Activation& activation, Bundle gate, Bundle up) {
  constexpr float kSqrtEightOverPi = 1.59576912f, kCubic = 0.044715f;
  switch (activation.kind) {
    case Activation::kSwiGlu: {
      const float limit = activation.limit, alpha = activation.alpha;
      const Curve capped = clamped(gate, -INFINITY, limit), clipped = clamped(up, -limit, limit);
      return {capped * sigmoid(Curve{alpha * capped.value, alpha * capped.slope}),
              {clipped.value + activation.up_offset, clipped.slope}};
    }
    case Activation::kGeGlu: {  // (1 + tanh(z)) / 2 is sigmoid(2z).
      const Curve inner = {kSqrtEightOverPi * (gate + kCubic * gate * gate * gate),
                           kSqrtEightOverPi * (1.0f + 3 * kCubic * gate * gate)};
      return {identity(gate) * sigmoid(inner), identity(up)};
    }
    case Activation::kSiTu:
      return {soft_clip(gate, activation.gate_beta) * sigmoid(identity(gate)),
              soft_clip(up, activation.up_beta)};
    case Activation::kRelu2:
      up = clamp(up, 0, INFINITY);
      return {{1, 0}, {up * up, up + up}};
  }
  no_case_for("activation", activation.kind);
}

void activate(Activation activation, const TileTotals& gate, const TileTotals& up) {
  for (int row = 0; row < up.rows; ++row) {
    for (int column = 0; column < up.columns; column += kBundleLanes) {
      const auto [of_gate, of_up] =
          curves_of(activation, Bundle::from(gate[row] + column), Bundle::from(up[row] + column));
      (of_gate.value * of_up.value).store_to(up[row] + column);
    }
  }
}

// For at most 128 columns of one row, which start at element `first` of the results. It gives their
// part of the routing weight's gradient.
MEGAMOE_INLINE float differentiate_block(const ActivationGradient& through, const float* totals,
                                         float weight, Output dup, int64_t first, int columns) {
  const Activation activation = through.activation;
  const Block unweighted(totals, Dtype::kF32, 0, columns);
  // These two become their own gradients.
  Block gate(through.gate ? through.gate : through.up, dup.dtype, first, columns);
  Block up(through.up, dup.dtype, first, columns);
  Block intermediate;
  for (int i = 0; i < kScaleBlock; i += kBundleLanes) {
    const auto [of_gate, of_up] =
        curves_of(activation, Bundle::from(gate.values + i), Bundle::from(up.values + i));
    const Bundle dintermediate = weight * Bundle::from(unweighted.values + i);
    (of_gate.value * of_up.value).store_to(intermediate.values + i);
    (dintermediate * of_up.value * of_gate.slope).store_to(gate.values + i);
    (dintermediate * of_gate.value * of_up.slope).store_to(up.values + i);
  }
  if (through.dgate) store_floats(through.dgate, dup.dtype, first, columns, gate.values);
  store_floats(dup.values, dup.dtype, first, columns, up.values);

  const float scale = intermediate.round_to(through.rows);
  if (through.rows != dup.dtype) {
    intermediate.multiply_by(scale);
    // Until it has its routing weight, a scaled row may be beyond float16's range.
    if (dup.dtype == Dtype::kBf16) intermediate.round_to(dup.dtype);
  }
  const float dweight = intermediate.dot(unweighted);
  if (through.intermediate) {
    intermediate.multiply_by(weight);
    store_floats(through.intermediate, dup.dtype, first, columns, intermediate.values);
  }
  return dweight;
}

void differentiate(const ActivationGradient& through, const TileTotals& totals, Output dup,
                   int num_rows, int first_row, int first_column) {
  constexpr int kRowsAhead = 4;
  const int size = bytes_of(dup.dtype);
  const void* arrays[] = {through.gate, through.up, through.dgate, dup.values,
                          through.intermediate};
  for (int column = 0; column < totals.columns; column += kScaleBlock) {
    const int columns = std::min(totals.columns - column, +kScaleBlock);
    float* dweights =
        through.dweights + int64_t{num_rows} * ((first_column + column) / kScaleBlock);
    for (int row = first_row; row < first_row + totals.rows; ++row) {
      const int64_t first = int64_t{row} * dup.width + first_column + column;
      for (const void* array : arrays) {
        if (array) prefetch(array, (first + kRowsAhead * dup.width) * size, columns * size);
      }
      dweights[row] = differentiate_block(through, totals[row - first_row] + column,
                                          through.weights[row], dup, first, columns);
    }
  }
}

}  // namespace
}  // namespace megamoe::cpu
