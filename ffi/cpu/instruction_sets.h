// What an instruction set offers to the ops, and which sets this processor runs.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "common/moe_problem.h"
#include "cpu/tiles.h"

namespace megamoe::cpu {

// Rows as a call gives them.
struct Input : RaggedRows {
  // Only without scales: what they are rounded to, and then a factor for all of them.
  Dtype rounded_to = Dtype::kF32;
  float scale = 1;
};

struct Output {
  void* values;  // [rows, width]
  Dtype dtype;
  int width;
};

// What a product fetches into the cache meanwhile.
struct Upcoming {
  Submatrix weights;                                     // Of the next product.
  std::array<std::span<const uint8_t>, 2> factors = {};  // Of this one's adapter.
};

struct WeightedRow {
  int64_t row;
  float weight;
};

// One of an adapter's two matrices, for one expert.
struct Factor {
  const void* values;  // [rank, depth] or [columns, rank]
  Dtype dtype, rounded_to;
  int rank;

  // `extent` is its other one.
  std::span<const uint8_t> bytes(size_t extent) const {
    return {static_cast<const uint8_t*>(values), extent * rank * bytes_of(dtype)};
  }
};

using MultiplyOuter = void (*)(const RaggedOuter&, const OuterTile&, void* room);

// The ops' arithmetic, for every format, at one width of vector.
struct Routines {
  // Fills a row's blocks from `first_block` on. Unless `copy` is null, it gets their values too.
  void (*store_row)(const Input&, int64_t input_row, const Rows&, int row, int first_block,
                    Output copy);
  // Any outer scale then multiplies the totals.
  void (*add_product)(const ChosenRows&, const Submatrix& weights, const Upcoming&,
                      const TileTotals&);
  // Adds `terms[row * stride + column]`.
  void (*add_terms)(const float* terms, int64_t stride, const TileTotals&);
  // Makes `low` the first `count` rows times `a`, rounded as that is. It is [count, rank], with
  // room for whole vectors. The rows' width is a multiple of 64.
  void (*multiply_first_factor)(const RaggedRows&, int count, Factor a, Totals low);
  // `b` starts at the tile's first column. It has a multiple of 64.
  void (*add_second_factor)(Totals low, Factor b, float scale, const TileTotals&);
  // Leaves its results in `up`.
  void (*activate)(Activation, const TileTotals& gate, const TileTotals& up);
  // Stores all the results of a product that ends in an activation's gradient.
  void (*differentiate)(const ActivationGradient&, const TileTotals&, Output dup, int num_rows,
                        int first_row, int first_column);
  void (*store_totals)(const TileTotals&, Output, int64_t first_row, int first_column);
  // Makes one row of y the sum of some rows of `results`, in their order.
  void (*combine)(Output results, std::span<const WeightedRow> terms, Output y, int64_t row);
  MultiplyOuter multiply_outer;
};

// A set that only adds instructions to a `base` leaves it the routines and the other products.
struct InstructionSet {
  const char* name;
  const Product* (*own_product)(Dtype weights, Dtype rows);  // Null for those that it leaves.
  const Routines* own_routines = nullptr;
  const InstructionSet* base = nullptr;
  MultiplyOuter multiply_bf16_outer = nullptr;  // If it has one that is quicker than in f32.

  const Routines& routines() const { return base ? base->routines() : *own_routines; }

  // Throws for an arithmetic that the kernel lacks. That is the same in every set.
  const Product& product_for(Dtype weights, Dtype rows) const;
};

extern const InstructionSet kAmx, kAvx512Bf16, kAvx512Vnni, kAvx512, kAvx2, kNeonDot, kPortable;

// The fastest comes first. There is always at least one.
std::vector<const InstructionSet*> supported_instruction_sets();

}  // namespace megamoe::cpu
