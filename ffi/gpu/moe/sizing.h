// What a launch's memory follows from, beside the call's shape.
#pragma once

#include <algorithm>

#include "common/moe_problem.h"
#include "gpu/row_form.h"

namespace megamoe::moe {

// How slots become rows. routing.h describes each.
enum class Routing { kUnsorted, kSorted, kSortedTogether };

// A tile with no more rows than this loads only these.
inline constexpr int kFewRows = 16;

// The most routes that a dispatcher copies before it tells of any.
inline constexpr int kDispatchBatch = 4;

struct Sizing {
  RowForm form;
  Routing routing;
  int num_peers, tile_rows;
  int band;            // See schedule.h.
  int window;          // How many row tiles the dispatchers may be ahead of the finished ones.
  bool splits_blocks;  // Whether two tiles make each scale block of the intermediates.
};

// Sized for the worst routing, so nothing is ever dropped.
struct RowCounts {
  int64_t routes, shared_rows, routed_rows;
  // The pool is a ring, which keeps the dispatchers from filling the link far ahead of the need. A
  // dispatcher that waits for a place may hold back rows of the last few tiles, so those must lie
  // in a later band than the tile that it waits for.
  int64_t pool_rows;
  int results_of_token;

  RowCounts(const MoeShape& shape, const Sizing& sizing) {
    const int tile_rows = sizing.tile_rows;
    const int64_t slots = int64_t{std::max(sizing.num_peers, 1)} * shape.num_tokens * shape.top_k;
    const int used_experts = std::min<int64_t>(slots, shape.num_experts);
    routes = slots + int64_t{shape.num_shared} * shape.num_tokens;
    shared_rows = int64_t{shape.num_shared} * round_up(shape.num_tokens, tile_rows);
    routed_rows = (slots + int64_t{used_experts} * (tile_rows - 1)) / tile_rows * tile_rows;
    const int pool_tiles = std::max(sizing.window, sizing.band + kDispatchBatch);
    pool_rows = std::min(rows(), int64_t{pool_tiles} * tile_rows);
    results_of_token = shape.top_k;
    if (sizing.routing == Routing::kUnsorted) {
      routes = 0, pool_rows = tile_rows, results_of_token = shape.num_shared + used_experts;
    }
  }

  int64_t rows() const { return shared_rows + routed_rows; }
};

}  // namespace megamoe::moe
