// The host side of the Hopper kernel for grouped products. It needs no scratch.
#pragma once

#include <vector>

#include "common/ragged_problem.h"
#include "sm90/pipeline_plan.h"

namespace megamoe::ragged {

inline constexpr int kMaxGroups = 1024;

// One of the products that a tile sums.
struct Term {
  enum Place { kUpdate, kMain, kSecond };

  Feed feed;
  int num_steps;  // Not for an outer product, which has as many as its group's rows need.
  bool is_update;
};

// The kernel's argument. An outer product's second operand is there as one matrix of weights too.
struct Params : RaggedDot {
  Term terms[3];
  int first_term, last_term;  // Of those that there are
  int num_steps;              // Of all terms
  int width;                  // Of the result
  bool is_outer;
  RaggedRows outer_rhs;
  hw::TensorMap gate_map, up_map;  // Of `through`, for hints alone
};

using Variant = VariantOf<Params>;

std::vector<const Variant*> all_variants();
// Both throw if there is none.
std::vector<const Variant*> variants_for(const RaggedDot& problem);
std::vector<const Variant*> variants_for(const RaggedOuter& problem);

// Loads every variant on the current device.
void preload();

// Both only enqueue: they neither allocate nor wait.
void launch(hw::Stream& stream, const Variant& variant, const RaggedDot& problem);
void launch(hw::Stream& stream, const Variant& variant, const RaggedOuter& problem);

}  // namespace megamoe::ragged
