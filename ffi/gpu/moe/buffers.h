// The memory of one launch: what lies in scratch, and what in the workspace where peers reach it.
#pragma once

#include <algorithm>

#include "common/moe_problem.h"
#include "gpu/arena.h"
#include "gpu/peers.h"
#include "gpu/row_form.h"

namespace megamoe::moe {

// One row of work: a token on its way through one of this rank's experts.
struct alignas(16) Route {
  struct alignas(16) Source {
    const uint8_t* codes;  // The token as a row, on its home rank.
    const float* scales;
  } source;
  void* result;  // Where its home rank expects the result.
  int row;       // Among the rows of all tiles.
};

// All start at zero.
struct Counters {
  Meeting meetings[2];
  uint32_t blocks_routed;
  uint32_t tickets_taken;
};

// What peers touch. Its layout follows the workspace's capacity and not the call, so that a rank
// that is one call ahead never writes over another part of a slower one's.
struct Exchange {
  int32_t* ids;       // [ranks, tokens, top_k], pushed by each rank
  uint8_t* codes;     // [tokens] rows, pulled by peers
  float* scales;      // [tokens, hidden / 128]
  uint16_t* results;  // [tokens, top_k, hidden], pushed by the experts' ranks

  static Exchange in(Arena& arena, RowForm form, int64_t ranks, int64_t tokens, int hidden,
                     int top_k) {
    return {arena.take<int32_t>(ranks * tokens * top_k),
            arena.take<uint8_t>(tokens * form.bytes(hidden)),
            arena.take<float>(tokens * ceil_div(hidden, kScaleBlock)),
            arena.take<uint16_t>(tokens * top_k * hidden)};
  }

  // One workspace serves every format.
  static Exchange in_workspace(Arena& arena, int ranks, const int (&capacity)[3]) {
    constexpr RowForm kLargest = {.scaled = false, .permuted = true};
    arena.take<PeerHeader>(1);
    return in(arena, kLargest, ranks, capacity[0], capacity[1], capacity[2]);
  }
};

// Rows sorted by expert. Each expert starts a new tile, and padding is never written.
struct TiledRows {
  uint8_t* codes;  // [capacity, row_bytes]
  float* scales;   // [channels / 128, capacity], so that a step's scales are contiguous
  int capacity, row_bytes;

  static TiledRows in(Arena& arena, RowForm form, int64_t capacity, int channels) {
    return {arena.take<uint8_t>(capacity * form.bytes(channels)),
            arena.take<float>(capacity * form.scales(channels)), int(capacity),
            form.bytes(channels)};
  }
};

// The most routes that a dispatcher copies before it tells of any.
inline constexpr int kDispatchBatch = 4;

// Sized for the worst routing, so nothing is ever dropped.
struct RowCounts {
  int64_t routes, shared_rows, routed_rows;
  // The pool is a ring. It holds as many routes as this rank sends, which is all of them on one
  // rank and about all under even routing. A dispatcher that waits for a place may hold back rows
  // of the last few tiles, so those must lie in a later band than the tile that it waits for.
  int64_t pool_rows;

  RowCounts(const MoeShape& shape, int num_peers, int tile_rows, int band) {
    const auto padded = [&](int64_t slots) {
      const int64_t padding = std::min<int64_t>(slots, shape.num_experts) * (tile_rows - 1);
      return (slots + padding) / tile_rows * tile_rows;
    };
    const int64_t own = int64_t{shape.num_tokens} * shape.top_k, all = std::max(num_peers, 1) * own;
    routes = all + int64_t{shape.num_shared} * shape.num_tokens;
    shared_rows = int64_t{shape.num_shared} * round_up(shape.num_tokens, tile_rows);
    routed_rows = padded(all);
    const int64_t least = (band + kDispatchBatch) * tile_rows;
    pool_rows = std::min(rows(), std::max(shared_rows + padded(own), least));
  }

  int64_t rows() const { return shared_rows + routed_rows; }
};

struct Buffers {
  Counters* counters;
  uint32_t* rows_arrived;      // For each row tile: rows copied into the pool.
  uint32_t* columns_ready;     // For each row tile: finished gate-and-up tiles.
  int64_t counter_bytes;       // All three, from `counters`.
  Route* routes;               // Sorted by expert, without padding.
  TiledRows pool;              // Tokens
  TiledRows intermediates[2];  // Of the shared and of the routed experts
  uint16_t* shared_results;    // [tokens, shared experts, hidden]
  Exchange exchange;           // In scratch too, if there is no workspace.

  static Buffers in(Arena& arena, const MoeShape& shape, RowForm form, int num_peers, int tile_rows,
                    int band) {
    const RowCounts counts(shape, num_peers, tile_rows, band);
    const int64_t tiles = counts.rows() / tile_rows, tokens = shape.num_tokens;
    return {
        arena.take<Counters>(1),
        arena.take<uint32_t>(tiles),
        arena.take<uint32_t>(tiles),
        arena.bytes(),
        arena.take<Route>(counts.routes),
        TiledRows::in(arena, form, counts.pool_rows, shape.hidden),
        {TiledRows::in(arena, form, counts.shared_rows, shape.shared_intermediate),
         TiledRows::in(arena, form, counts.routed_rows, shape.intermediate)},
        arena.take<uint16_t>(tokens * shape.num_shared * shape.hidden),
        num_peers ? Exchange{} : Exchange::in(arena, form, 0, tokens, shape.hidden, shape.top_k)};
  }
};

}  // namespace megamoe::moe
