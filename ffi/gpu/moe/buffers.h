// The memory of one launch: what lies in scratch, and what in the workspace where peers reach it.
#pragma once

#include <algorithm>

#include "common/moe_problem.h"
#include "gpu/arena.h"
#include "gpu/peers.h"

namespace megamoe::moe {

// How a kernel keeps rows of activations in memory.
struct RowForm {
  Dtype dtype;  // bf16 or f16; or e4m3, with a scale for each block of 128 channels
  // Whole blocks, each in the order in which threads decode weights: see RowBlock. Such
  // weights are the first operand of their product, so its tiles come out transposed.
  bool permuted;

  constexpr bool scaled() const { return dtype == Dtype::kE4m3; }
  constexpr Dtype results() const { return Arithmetic{.rows = dtype}.results(); }
  constexpr int bytes(int channels) const {
    return (permuted ? round_up(channels, kScaleBlock) : channels) * bytes_of(dtype);
  }
  constexpr int scales(int channels) const {
    return scaled() ? ceil_div(channels, kScaleBlock) : 0;
  }
};

// How slots become rows. routing.h describes each.
enum class Routing { kUnsorted, kSorted, kSortedTogether };

// A tile with no more rows than this loads only these.
inline constexpr int kFewRows = 16;

// The most routes that a dispatcher copies before it tells of any.
inline constexpr int kDispatchBatch = 4;

// A row times the first factors of its adapters is its low row: gate's ranks, up's, then down's.
constexpr int low_width(const ExpertStack& stack) {
  return stack.gate.adapter.rank + stack.up.adapter.rank + stack.down.adapter.rank;
}

// What the memory follows from. The counts are for the worst routing, so nothing is ever dropped.
struct Sizing {
  MoeShape shape;  // With the tokens of one launch
  RowForm form;
  Routing routing;
  int num_peers, tile_rows;
  int band;            // See schedule.h.
  int window;          // How many row tiles the dispatchers may be ahead of the finished ones.
  bool splits_blocks;  // Whether two tiles make each scale block of the intermediates.
  int low_width;

  bool sorts() const { return routing != Routing::kUnsorted; }
  int64_t slots() const { return int64_t{std::max(num_peers, 1)} * shape.num_tokens * shape.top_k; }
  int64_t shared_slots() const { return int64_t{shape.num_shared} * shape.num_tokens; }
  int64_t used_experts() const { return std::min<int64_t>(slots(), shape.num_experts); }
  int results_of_token() const { return sorts() ? shape.top_k : shape.num_shared + used_experts(); }

  int64_t shared_tiles() const { return shape.num_shared * ceil_div(shape.num_tokens, tile_rows); }
  int64_t routed_tiles() const { return (slots() + used_experts() * (tile_rows - 1)) / tile_rows; }
  int64_t row_tiles() const { return shared_tiles() + routed_tiles(); }

  // The pool is a ring, which keeps the dispatchers from filling the link far ahead of the need. A
  // dispatcher that waits for a place may hold back rows of the last few tiles, so those must lie
  // in a later band than the tile that it waits for.
  int pool_tiles() const {
    return sorts() ? std::min<int64_t>(row_tiles(), std::max(window, band + kDispatchBatch)) : 1;
  }
};

// The shared and the routed experts differ in their intermediate width. The kernel numbers all
// experts together, the shared ones first.
enum StackIdx { kShared, kRouted };

// One row of work: a token on its way through one of this rank's experts.
struct alignas(16) Route {
  struct alignas(16) Source {
    const uint8_t* codes;  // The token as a row, on its home rank.
    const float* scales;
  } source;
  void* result;  // Where its home rank expects the result.
  int row;       // Among the rows of all tiles.
  int kept_row;  // As `Kept` gives it, if there is one.
};

struct Counters {
  Meeting meetings[2];
  uint32_t blocks_counted, blocks_routed;
  uint32_t tickets_taken;
};

// What peers touch. Its layout follows the workspace's capacity and not the call, so that a rank
// that is one call ahead never writes over another part of a slower one's.
struct Exchange {
  int32_t* ids;    // [ranks, tokens, top_k], pushed by each rank
  uint8_t* codes;  // [tokens] rows, pulled by peers
  float* scales;   // [tokens, hidden / 128]
  // [tokens, top_k, hidden], pushed by the experts' ranks; or by route, if unsorted
  uint16_t* results;

  static Exchange in(Arena& arena, RowForm form, int64_t ranks, int64_t tokens, int hidden,
                     int top_k) {
    return {arena.take<int32_t>(ranks * tokens * top_k),
            arena.take<uint8_t>(tokens * form.bytes(hidden)),
            arena.take<float>(tokens * ceil_div(hidden, kScaleBlock)),
            arena.take<uint16_t>(tokens * top_k * hidden)};
  }

  // One workspace serves every format.
  static Exchange in_workspace(Arena& arena, int ranks, const int (&capacity)[3]) {
    constexpr RowForm kLargest = {.dtype = Dtype::kBf16, .permuted = true};
    arena.take<PeerHeader>(1);
    return in(arena, kLargest, ranks, capacity[0], capacity[1], capacity[2]);
  }
};

// Rows sorted by expert. Each expert starts a new tile, and padding is never written.
struct TiledRows {
  uint8_t* codes;  // [capacity, row_bytes]
  float* scales;   // [channels / 128, capacity], so that a step's scales are contiguous
  int capacity, row_bytes;

  static TiledRows in(Arena& arena, const Sizing& sizing, int64_t tiles, int channels) {
    const int64_t capacity = tiles * sizing.tile_rows;
    const int row_bytes = sizing.form.bytes(channels);
    return {arena.take<uint8_t>(capacity * row_bytes),
            arena.take<float>(capacity * sizing.form.scales(channels)), int(capacity), row_bytes};
  }
};

// Where two tiles put a scale block of the intermediates together. See row_epilogue.h.
struct BlockHalves {
  static constexpr int kRows = 16;  // Of one warp

  uint32_t* done;  // [rows / kRows, blocks]
  float* values;   // [rows / kRows, blocks, kRows * kScaleBlock]
  int blocks;
};

struct Buffers {
  // The kernel begins by zeroing `counter_bytes` from here, which are all the counters.
  Counters* counters;
  uint32_t* rows_arrived;   // For each row tile: rows copied into the pool.
  uint32_t* columns_ready;  // For each row tile: finished gate-and-up tiles.
  uint32_t* lows_ready;     // For each row tile: finished low tiles of gate and up, and of down.
  uint32_t* expert_rows;    // For each expert, where blocks count together.
  int64_t counter_bytes;
  BlockHalves halves;
  Route* routes;               // Sorted by expert, without padding.
  TiledRows pool;              // Tokens
  TiledRows intermediates[2];  // For each StackIdx
  uint16_t* lows;  // [the routed intermediates' rows, low_width], in the backward pass's dtype
  uint16_t* shared_results;  // [tokens, shared experts, hidden]
  Exchange exchange;         // In scratch too, if there is no workspace.

  static Buffers in(Arena& arena, const Sizing& sizing) {
    const MoeShape& shape = sizing.shape;
    const int64_t tiles = sizing.row_tiles(), rows = tiles * sizing.tile_rows;
    const int blocks = sizing.form.scales(std::max(shape.intermediate, shape.shared_intermediate));
    const int64_t pairs = sizing.splits_blocks ? rows / BlockHalves::kRows * blocks : 0;

    Buffers buffers = {.counters = arena.take<Counters>(1),
                       .rows_arrived = arena.take<uint32_t>(tiles),
                       .columns_ready = arena.take<uint32_t>(tiles),
                       .lows_ready = arena.take<uint32_t>(sizing.low_width ? 2 * tiles : 0),
                       .expert_rows = arena.take<uint32_t>(shape.num_shared + shape.num_experts)};
    uint32_t* halves_done = arena.take<uint32_t>(pairs);
    buffers.counter_bytes = arena.bytes();
    buffers.halves = {halves_done, arena.take<float>(pairs * BlockHalves::kRows * kScaleBlock),
                      blocks};
    buffers.routes = arena.take<Route>(sizing.sorts() ? sizing.slots() + sizing.shared_slots() : 0);
    buffers.pool = TiledRows::in(arena, sizing, sizing.pool_tiles(), shape.hidden);
    buffers.intermediates[kShared] =
        TiledRows::in(arena, sizing, sizing.shared_tiles(), shape.shared_intermediate);
    buffers.intermediates[kRouted] =
        TiledRows::in(arena, sizing, sizing.routed_tiles(), shape.intermediate);
    buffers.lows =
        arena.take<uint16_t>(sizing.routed_tiles() * sizing.tile_rows * sizing.low_width);
    buffers.shared_results = arena.take<uint16_t>(sizing.shared_slots() * shape.hidden);
    if (sizing.num_peers == 0) {
      buffers.exchange = Exchange::in(arena, sizing.form, 0, shape.num_tokens, shape.hidden,
                                      sizing.results_of_token());
    }
    return buffers;
  }
};

}  // namespace megamoe::moe
