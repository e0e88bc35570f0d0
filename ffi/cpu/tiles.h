// How a product is cut into tiles, which are what one thread computes at a time.
#pragma once

#include <array>
#include <memory>
#include <numeric>
#include <vector>

#include "common/ragged_problem.h"
#include "common/scratch.h"
#include "cpu/product.h"
#include "cpu/window.h"

namespace megamoe::cpu {

// The most rows that share one pass over a matrix.
inline constexpr int kMaxTileRows = 192;
inline constexpr int kMaxTileTotals = kMaxTileRows * kScaleBlock;

// Its first column and its first depth are multiples of 128.
struct Submatrix {
  Weights matrix;
  Area area;
};

// Consecutive rows that have one matrix of a stack. A batch is a group that fits in a tile.
struct Group {
  int first_row, rows;
  int64_t matrix_idx;
};

// Whatever the sizes, these lie inside the rows.
inline std::vector<Group> groups_of(const Groups& sized) {
  std::vector<Group> groups;
  for (int idx = 0, first_row = 0; idx < sized.count; ++idx) {
    const int rows = std::clamp(sized.sizes[idx], 0, sized.num_rows - first_row);
    groups.push_back({first_row, rows, idx});
    first_row += rows;
  }
  return groups;
}

// Where a row lies in `values` and `scales`.
[[gnu::always_inline]] inline int64_t source_of(const RaggedRows& rows, int64_t row) {
  return rows.indices ? std::clamp(rows.indices[row], 0, rows.num_tokens - 1) : row;
}

[[gnu::always_inline]] inline const uint8_t* address_in(const RaggedRows& rows, int64_t row,
                                                        int channel) {
  const int64_t index = source_of(rows, row) * rows.width + channel;
  return static_cast<const uint8_t*>(rows.values) + index * bytes_of(rows.dtype);
}

// A rectangle of one group's weight gradient. Its rows are channels of lhs, and its columns of rhs.
struct OuterTile {
  Group group;
  int first_row, rows;
  int first_column, columns;
};

// The most columns in such a tile, and the most rows of its group that are summed in registers.
inline constexpr int kOuterColumns = 512, kOuterDepth = 256;

// Memory of this thread's own, for copies of operands that should stay in its core's cache.
inline constexpr int kOwnBytes = kOuterDepth * (kWidestPanel + kOuterColumns) * sizeof(float);

inline Scratch own_scratch() {
  struct alignas(kCacheLine) Room {
    uint8_t bytes[kOwnBytes];
  };
  thread_local const std::unique_ptr<Room> room(new Room);
  return {room->bytes, kOwnBytes};
}

template <class Batch>
struct Tile {
  const Batch* batch;
  int first_column, columns;

  Submatrix weights_in(const Weights& stack) const {
    return {matrix_at(stack, batch->matrix_idx), {first_column, columns, 0, stack.depth}};
  }
};

// A multiple of 128, for one of `num_batches` batches of rows that `num_threads` share.
inline int tile_width(const Weights& matrix, int num_rows, int num_batches, int num_threads) {
  // Memory is quick only in long runs, and in a depth-first matrix a run is as long as a tile is
  // wide.
  constexpr int kWantedRunBytes = 2048;
  // So that threads which start late or run slowly still end together.
  constexpr int kWantedTilesPerThread = 2;
  if (!matrix.depth_first) return kScaleBlock;
  const int blocks = ceil_div(matrix.columns, kScaleBlock);
  const int most_blocks =
      std::min(kMaxTileRows / num_rows, kWantedRunBytes * 8 / bits_of(matrix.dtype) / kScaleBlock);
  const int tiles = std::max(ceil_div(blocks, most_blocks),
                             ceil_div(kWantedTilesPerThread * num_threads, num_batches));
  return ceil_div(blocks, tiles) * kScaleBlock;
}

template <class Batch, class StackOf>
std::vector<Tile<Batch>> tiles_of(const std::vector<Batch>& batches, int num_threads,
                                  StackOf stack_of) {
  std::vector<Tile<Batch>> tiles;
  for (const Batch& batch : batches) {
    const Weights& stack = stack_of(batch);
    const int width = tile_width(stack, batch.rows, batches.size(), num_threads);
    for (int first = 0; first < stack.columns; first += width) {
      tiles.push_back({&batch, first, std::min(width, stack.columns - first)});
    }
  }
  return tiles;
}

// Each row has room for whole panels.
struct TileTotals : Totals {
  int rows, columns;
};

// In memory of this thread's own, since a small stack lacks the room. That has two places of
// `kMaxTileTotals`.
inline TileTotals zeroed_totals(int rows, int columns, int place = 0) {
  struct alignas(kCacheLine) Room {
    float totals[2 * kMaxTileTotals];
  };
  thread_local const auto room = std::make_unique<Room>();
  const Totals totals = {room->totals + place * kMaxTileTotals, round_up(columns, kWidestPanel)};
  std::fill(totals[0], totals[rows], 0.0f);
  return {totals, rows, columns};
}

// All of them, which are at most a tile's.
inline ChosenRows in_order(const Rows& rows) {
  static constexpr auto kIndices = [] {
    std::array<int32_t, kMaxTileRows> indices;
    std::iota(indices.begin(), indices.end(), 0);
    return indices;
  }();
  return {rows, kIndices.data(), rows.count};
}

// Calls `body(first, size)` on the fewest nearly equal parts of `count` that are at most `most`.
template <class Body>
void split_evenly(int count, int most, Body body) {
  for (int first = 0, parts = ceil_div(count, most); parts > 0; --parts) {
    const int size = ceil_div(count - first, parts);
    body(first, size);
    first += size;
  }
}

}  // namespace megamoe::cpu
