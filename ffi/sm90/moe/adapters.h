// LoRA adapters: where their operands lie, and the epilogue that adds them to a tile. low_tile.h
// makes the low rows that it starts from.
//
// The factors are read as their user holds them, and rounded in registers. Both products are
// mma.sync, which takes all its operands from there and is as narrow as the least rank.
#pragma once

#include "sm90/moe/tile_operands.h"

namespace megamoe::moe {

DEVICE uint32_t* lows_ready(const Layer& layer, const Tile& tile) {
  return layer.buffers.lows_ready + 2 * tile.row_tile + (tile.kind == Tile::kDown);
}

// The part of a low row that belongs to this kind of tile.
DEVICE uint16_t* low_row(const Layer& layer, const Tile& tile, int row) {
  const ExpertStack& stack = layer.problem.routed;
  const int first = tile.kind == Tile::kDown ? ranks_of(stack, Tile::kGateUp) : 0;
  return layer.buffers.lows + int64_t{tile.intermediate_row + row} * low_width(stack) + first;
}

DEVICE int64_t matrix_of(const Adapter& adapter, const Tile& tile) {
  return adapter.has_layers ? tile.matrix : tile.expert;
}

DEVICE int factor_bytes(Dtype dtype) { return dtype == Dtype::kF32 ? 4 : 2; }

// 8 rows of a first factor, from `rank` on among all the ranks of this kind of tile.
struct FirstFactor {
  const uint8_t* rows;
  Dtype dtype;
  int depth;

  static DEVICE FirstFactor at(const Layer& layer, const Tile& tile, int rank) {
    const ExpertStack& stack = layer.problem.routed;
    const int of_gate = tile.kind == Tile::kDown ? 0 : stack.gate.adapter.rank;
    const Projection& other = tile.kind == Tile::kDown ? stack.down : stack.up;
    const Adapter& adapter = rank < of_gate ? stack.gate.adapter : other.adapter;
    const int64_t row =
        matrix_of(adapter, tile) * adapter.rank + rank - (rank < of_gate ? 0 : of_gate);
    const int64_t byte = row * other.depth * factor_bytes(adapter.a_dtype);
    return {static_cast<const uint8_t*>(adapter.a) + byte, adapter.a_dtype, other.depth};
  }
};

// For a whole warp.
DEVICE void prefetch_bytes(const uint8_t* start, int bytes) {
  constexpr int kLine = 128;
#pragma unroll 1
  for (int byte = own_lane() * kLine; byte < bytes; byte += hw::kWarpSize * kLine) {
    hw::prefetch(start + byte);
  }
}

// For the loader. It starts the factors that the math warps will read on their way to L2.
template <class Recipe>
DEVICE void prefetch_factors(const Layer& layer, const Tile& tile) {
  const int ranks = ranks_of(layer.stack(tile.stack), tile.kind);
  if (ranks == 0) return;
#pragma unroll 1
  for (int idx = 0; idx < 2; ++idx) {
    if (!tile.is_low) {
      const TileHalf half = half_of<Recipe>(layer, tile, idx);
      const Adapter& adapter = half.weights.adapter;
      const int column_bytes = adapter.rank * factor_bytes(adapter.b_dtype);
      const int64_t column = matrix_of(adapter, tile) * half.weights.columns + half.first_column;
      prefetch_bytes(static_cast<const uint8_t*>(adapter.b) + column * column_bytes,
                     min(half.columns_left(), Recipe::kHalfColumns) * column_bytes);
    } else if (const int rank = tile.first_column + idx * kRankMultiple; rank < ranks) {
      const FirstFactor a = FirstFactor::at(layer, tile, rank);
      prefetch_bytes(a.rows, kRankMultiple * a.depth * factor_bytes(a.dtype));
    }
  }
}

// A lane's pair among 8 ranks of every eighth row from `first` on. Padding takes the last row's.
template <int kCount>
DEVICE void load_lows(uint32_t (&pairs)[kCount], const Layer& layer, const Tile& tile, int first,
                      int rank) {
  const int lane = own_lane();
  const uint16_t* own = low_row(layer, tile, 0) + rank + fragment_column(0, lane);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const unsigned row = min(first + fragment_row(i, lane), tile.rows - 1);
    pairs[i] =
        hw::load(reinterpret_cast<const uint32_t*>(own + row * low_width(layer.problem.routed)));
  }
}

// Whether a half has this column. Every test within one multiple of the width is the same.
DEVICE bool has_column(const TileHalf& half, int column) {
  return column / kWidthMultiple * kWidthMultiple < half.columns_left();
}

// The same as load_lows, of the second factor's columns. Past the edge they repeat the first ones.
template <int kCount>
DEVICE void load_second_factor(float (&pairs)[kCount][2], const Tile& tile, const TileHalf& half,
                               int first, int rank) {
  const Adapter& adapter = half.weights.adapter;
  const int64_t column =
      matrix_of(adapter, tile) * half.weights.columns + half.first_column + first;
  const int lane = own_lane();
  const int64_t start =
      (column + fragment_row(0, lane)) * adapter.rank + rank + fragment_column(0, lane);
  const uint8_t* own =
      static_cast<const uint8_t*>(adapter.b) + start * factor_bytes(adapter.b_dtype);
  with_wide_float(adapter.b_dtype, [&](auto type) {
    Packed<decltype(type)::value, 2> loaded[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int further =
          8 * i < kWidthMultiple || has_column(half, 8 * i) ? 8 * i : 8 * i % kWidthMultiple;
      loaded[i].load(own, unsigned(further * adapter.rank));
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) pairs[i][0] = loaded[i][0], pairs[i][1] = loaded[i][1];
  });
}

// For a math warp, once the low rows are ready. Its values are 16 lines of the half, which are rows
// or, where the tile is transposed, columns. Columns past the edge stay zero.
template <class Recipe, int kValues>
DEVICE void add_adapter(float (&values)[kValues], const Layer& layer, const Tile& tile,
                        int half_idx, int warp) {
  constexpr bool kTransposed = Recipe::kRowForm.permuted;
  constexpr int kPairs = kValues / 4;
  const ExpertStack& stack = layer.problem.routed;
  const TileHalf half = half_of<Recipe>(layer, tile, half_idx);
  const int first_line = hw::from_here_on(warp) * kWarpRows;
  const int first_rank = &half.weights == &stack.up ? stack.gate.adapter.rank : 0;
  if (!has_column(half, kTransposed ? first_line : 0)) return;
#pragma unroll 1
  for (int rank = 0; rank < half.weights.adapter.rank; rank += kRankMultiple) {
    // With many columns, addresses that were kept would cost the main loop its uniform registers.
    Tile copy = tile;
    if constexpr (!kTransposed) {
      copy.stack = hw::from_here_on(tile.stack);
      copy.first_column = hw::from_here_on(tile.first_column);
    }
    const Tile& anew = kTransposed ? tile : copy;
    const TileHalf own = kTransposed ? half : half_of<Recipe>(layer, anew, half_idx);
    uint32_t lows[kTransposed ? kPairs : 2];
    float b[kTransposed ? 2 : kPairs][2];
    load_lows(lows, layer, anew, kTransposed ? 0 : hw::from_here_on(first_line), first_rank + rank);
    load_second_factor(b, anew, own, kTransposed ? first_line : 0, rank);
    with_backward_dtype<Recipe::kRowForm>(layer, [&](auto type) {
      constexpr Dtype kType = decltype(type)::value;
      const auto rounded = [&](int idx) { return pack<kType>(b[idx][0], b[idx][1]); };
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        if (!kTransposed && !has_column(own, 8 * pair)) break;
        float product[4] = {};
        if constexpr (kTransposed) {
          hw::warp_mma<kType>(product, {rounded(0), rounded(1)}, lows[pair]);
        } else {
          hw::warp_mma<kType>(product, lows, rounded(pair));
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& value = values[value_idx(pair, 0) + i];
          value = fmaf(layer.problem.adapter_scale, product[i], value);
        }
      }
    });
  }
}

}  // namespace megamoe::moe
