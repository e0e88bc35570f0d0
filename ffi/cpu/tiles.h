// How a product is cut into tiles, which are what one thread computes at a time.
#pragma once

#include <cstdint>

#include "cpu/product.h"

namespace megamoe::cpu {

// The most rows that share one pass over a matrix.
inline constexpr int kMaxTileRows = 192;
inline constexpr int kMaxTileTotals = kMaxTileRows * kScaleBlock;

// Its first column and its first depth are multiples of 128.
struct Submatrix {
  Weights matrix;
  Area area;
};

// A multiple of 128, for one of `num_batches` batches of rows that `num_threads` share.
int tile_width(const Weights& matrix, int num_rows, int num_batches, int num_threads);

// Room for the totals of two tiles, which a small stack lacks. It lives as long as the thread.
float* totals_of_this_thread();

// The same for one block of each of a tile's rows.
void* row_blocks_of_this_thread();

// 0, 1, 2 and so on, for all rows of a tile.
const int32_t* consecutive_rows();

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
