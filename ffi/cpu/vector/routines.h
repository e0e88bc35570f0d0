// The `Routines`, at the vector width of the including file.
#pragma once

#include "cpu/instruction_sets.h"
#include "cpu/vector/activations.h"
#include "cpu/vector/adapters.h"
#include "cpu/vector/outer.h"
#include "cpu/vector/projection.h"
#include "cpu/vector/rows.h"

namespace megamoe::cpu {
namespace {

void add_terms(const float* terms, int64_t stride, const TileTotals& totals) {
  for (int row = 0; row < totals.rows; ++row, terms += stride) {
    for (int column = 0; column < totals.columns; ++column) totals[row][column] += terms[column];
  }
}

void multiply_outer(const RaggedOuter& problem, const OuterTile& tile, void* room) {
  FloatDtypes::choose(problem.lhs.dtype, [&]<Dtype kDtype>() {
    OuterProduct<InF32, kDtype>::run(problem, tile, room);
  });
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
    .add_product = add_product,
    .add_terms = add_terms,
    .multiply_first_factor = multiply_first_factor,
    .add_second_factor = add_second_factor,
    .activate = activate,
    .differentiate = differentiate,
    .store_totals = store_totals,
    .combine = combine,
    .multiply_outer = multiply_outer,
};

}  // namespace
}  // namespace megamoe::cpu
