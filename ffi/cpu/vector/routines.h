// The `Routines`, at the vector width of the including file.
#pragma once

#include "cpu/instruction_sets.h"
#include "cpu/vector/projection.h"
#include "cpu/vector/rows.h"

namespace megamoe::cpu {
namespace {

void add_terms(const float* terms, int64_t stride, const TileTotals& totals) {
  for (int row = 0; row < totals.rows; ++row, terms += stride) {
    for (int column = 0; column < totals.columns; ++column) totals[row][column] += terms[column];
  }
}

// exp(x) is power * (1 + excess). Apart, the two also give exp(x) - 1 without cancellation.
struct Exponential {
  Floats power, excess;
};

MEGAMOE_INLINE Exponential exponential(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  // At these ends the power becomes 0 and infinity.
  x = at_least(at_most(x, 89.0f), -88.0f);
  const Floats shifted = x * kLog2E + kRounder, whole = shifted - kRounder;
  const Floats rest = x - whole * kLn2High - whole * kLn2Low;
  Floats series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1.0f}) {
    series = series * rest + term;
  }
  return {Floats((Bits(shifted) + 127) << 23), series * rest};
}

MEGAMOE_INLINE Floats sigmoid(Floats x) {
  const auto [power, excess] = exponential(-x);
  return 1.0f / (1.0f + power * (1.0f + excess));
}

MEGAMOE_INLINE Floats tanh(Floats x) {
  const auto [power, excess] = exponential(2.0f * clip(x, 10.0f));
  const Floats less_one = power * excess + (power - 1.0f);
  return less_one / (less_one + 2.0f);
}

MEGAMOE_INLINE Floats soft_clip(Floats x, float limit) { return limit * tanh(x / limit); }

// To within a few units in the last place of f32.
MEGAMOE_INLINE Floats activated(const Activation& activation, Floats gate, Floats up) {
  constexpr float kSqrtEightOverPi = 1.59576912f;
  switch (activation.kind) {
    case Activation::kSwiGlu:
      gate = at_most(gate, activation.limit);
      return gate * sigmoid(activation.alpha * gate) *
             (clip(up, activation.limit) + activation.up_offset);
    case Activation::kGeGlu:  // (1 + tanh(z)) / 2 is sigmoid(2z).
      return gate * sigmoid(kSqrtEightOverPi * (gate + 0.044715f * gate * gate * gate)) * up;
    case Activation::kSiTu:
      return soft_clip(gate, activation.gate_beta) * sigmoid(gate) *
             soft_clip(up, activation.up_beta);
    case Activation::kRelu2:
      break;
  }
  no_case_for("activation", activation.kind);
}

void activate(Activation activation, const TileTotals& gate, const TileTotals& up) {
  for (int row = 0; row < gate.rows; ++row) {
    for (int column = 0; column < gate.columns; column += kLanes) {
      float* value = gate[row] + column;
      store(value, activated(activation, load<Floats>(value), load<Floats>(up[row] + column)));
    }
  }
}

void store_totals(const TileTotals& totals, Output y, int64_t first_row, int first_column) {
  for (int row = 0; row < totals.rows; ++row) {
    const int64_t first = (first_row + row) * y.width + first_column;
    store_floats(y.values, y.dtype, first, totals.columns, totals[row]);
  }
}

// The width is whole vectors.
void combine(Output results, std::span<const WeightedRow> terms, Output y, int64_t row) {
  FloatDtypes::choose(results.dtype, [&]<Dtype kDtype>() MEGAMOE_INLINE_LAMBDA {
    for (int column = 0; column < y.width; column += kLanes) {
      Floats sum = {};
      for (const WeightedRow& term : terms) {
        sum += term.weight * load_as_floats(results.values, kDtype, term.row * y.width + column);
      }
      store_rounded(y.values, y.dtype, row * y.width + column, sum);
    }
  });
}

constexpr Routines kRoutines = {
    .store_row = store_row,
    .store_columns = store_columns,
    .add_product = add_product,
    .add_terms = add_terms,
    .activate = activate,
    .store_totals = store_totals,
    .combine = combine,
};

}  // namespace
}  // namespace megamoe::cpu
