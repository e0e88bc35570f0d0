// Where the operands of a tile lie, and where its results go. The rows are pooled tokens or
// intermediates. schedule.h says what the halves of the weights are.
#pragma once

#include "gpu/moe/schedule.h"
#include "sm90/moe/params.h"
#include "sm90/products/block_scaled.h"
#include "sm90/products/column_scales.h"

namespace megamoe::moe {

template <class Recipe>
DEVICE TileHalf half_of(const Layer& layer, const Tile& tile, int half) {
  const ExpertStack& stack = layer.stack(tile.stack);
  const bool gated = has_gate(layer, tile.kind);
  const Projection& gate_or_up = gated && half == 0 ? stack.gate : stack.up;
  return {tile.kind == Tile::kDown ? stack.down : gate_or_up, tile.matrix,
          tile.first_column + (gated ? 0 : half * Recipe::kHalfColumns)};
}

DEVICE const TiledRows& rows_of(const Layer& layer, const Tile& tile) {
  return tile.kind == Tile::kDown ? layer.buffers.intermediates[tile.stack] : layer.buffers.pool;
}
DEVICE int first_row_of(const Tile& tile) {
  return tile.kind == Tile::kDown ? tile.intermediate_row : tile.pool_row;
}

// The start of a row, or null for padding. Results go straight to their home rank. Nobody reads
// them before the closing meeting, so those stores need no fence.
DEVICE uint8_t* destination(const Layer& layer, const Tile& tile, int row) {
  if (row >= tile.rows) return nullptr;
  if (tile.kind == Tile::kDown) {
    const int64_t route = tile.first_route + row;
    if (layer.sorts()) return static_cast<uint8_t*>(hw::load(&layer.buffers.routes[route].result));
    return reinterpret_cast<uint8_t*>(layer.buffers.exchange.results +
                                      route * layer.problem.shape.hidden);
  }
  const TiledRows& rows = layer.buffers.intermediates[tile.stack];
  return rows.codes + int64_t{tile.intermediate_row + row} * rows.row_bytes;
}

// Where a row's part of a half of gate or up is kept, or null.
DEVICE uint8_t* kept_part(const Layer& layer, const Tile& tile, const TileHalf& half, int row) {
  if (row >= tile.rows) return nullptr;
  const ExpertStack& stack = layer.stack(tile.stack);
  const uint32_t kept_row = hw::load(&layer.buffers.routes[tile.first_route + row].kept_row);
  if (kept_row >= uint32_t(stack.kept.capacity)) return nullptr;
  void* rows = &half.weights == &stack.gate ? stack.kept.gate : stack.kept.up;
  const int64_t element = int64_t{kept_row} * stack.intermediate + half.first_column;
  return static_cast<uint8_t*>(rows) + element * sizeof(uint16_t);
}

// Calls body(std::integral_constant) with the backward pass's dtype. `variants_for` has refused all
// but these. A trap for others would lengthen the main loop.
template <RowForm kForm, class Body>
DEVICE void with_backward_dtype(const Layer& layer, Body&& body) {
  if constexpr (!kForm.scaled()) {
    body(std::integral_constant<Dtype, kForm.dtype>{});
  } else if (layer.problem.backward_dtype == Dtype::kBf16) {
    body(std::integral_constant<Dtype, Dtype::kBf16>{});
  } else {
    body(std::integral_constant<Dtype, Dtype::kF16>{});
  }
}

DEVICE void store_intermediate_scale(const Layer& layer, const Tile& tile, int row, int column,
                                     float scale) {
  const TiledRows& rows = layer.buffers.intermediates[tile.stack];
  float* scales = rows.scales + int64_t{column / kScaleBlock} * rows.capacity;
  if (hw::lane_idx() % 4 == 0 && row < tile.rows) {
    hw::store(scales + tile.intermediate_row + row, scale);
  }
}

template <class Recipe>
class TileOperands {
 public:
  const TileHalf halves[2];

  DEVICE TileOperands(const Params& params, const Tile& tile)
      : halves{half_of<Recipe>(params, tile, 0), half_of<Recipe>(params, tile, 1)},
        depth_first_(params.problem.arithmetic.depth_first) {
    const StackMaps& maps = params.maps[tile.stack];
    const bool down = tile.kind == Tile::kDown;
    const int width = tile_width<Recipe>(params, tile.kind);
    columns_apart_ = tile.tile_rows > Recipe::kRows ? 0 : width;
    rows_ = &rows_of(params, tile);
    first_row_ = first_row_of(tile);
    // The stage keeps stale rows past those loaded, and their results are never stored.
    const bool few = tile.tile_rows <= kFewRows;
    const RowMaps& row_maps = down ? maps.intermediates : params.pool_maps;
    row_map_ = few ? &row_maps.few : &row_maps.whole;
    stage_bytes_ = sizeof(typename Recipe::Stage) - (few ? kBytesPastFewRows : 0);
    weight_maps_[0] = down ? &maps.down : &maps.gate;
    weight_maps_[1] = down ? &maps.down : &maps.up;
  }

  DEVICE RowScaleSource<Recipe::kRows> row_scales() const {
    return {rows_->scales + first_row_, rows_->capacity};
  }

  // For one lane. In a cluster each block loads one half of the weights for both, even where they
  // take different columns. That keeps either from getting a whole ring ahead of the other.
  DEVICE void load(int step, typename Recipe::Stage& stage, hw::Barrier& filled) const {
    hw::arrive_expecting(filled, stage_bytes_);
#pragma unroll
    for (int box = 0; box < Recipe::kRowBoxes; ++box) {
      const int byte = (step * Recipe::kRowBoxes + box) * hw::kBoxBytes;
      hw::tma_load(stage.rows[box], *row_map_, {byte, first_row_, 0}, filled);
    }
    if constexpr (Recipe::kClusterSize == 1) {
      for_each_box(step, 0, [&](int half, int byte, hw::BoxOrigin origin) {
        hw::tma_load(stage.weights[half] + byte, *weight_maps_[half], origin, filled);
      });
    } else if (columns_apart_ == 0) {
      load_own_half(step, 0, Recipe::kWholeCluster, stage, filled);
    } else {
      const int rank = Recipe::cluster_rank();
      load_own_half(step, -rank * columns_apart_, 0b01, stage, filled);
      load_own_half(step, (1 - rank) * columns_apart_, 0b10, stage, filled);
    }
  }

  // Starts one step's weights on their way to L2.
  DEVICE void prefetch(int step) const {
    for_each_box(step, 0, [&](int half, int, hw::BoxOrigin origin) {
      hw::tma_prefetch(*weight_maps_[half], origin);
    });
  }

 private:
  static constexpr int kBytesPastFewRows =
      Recipe::kRowBoxes * (Recipe::kRows - kFewRows) * hw::kBoxBytes;

  DEVICE void load_own_half(int step, int shift, uint16_t blocks, typename Recipe::Stage& stage,
                            hw::Barrier& filled) const {
    for_each_box(step, shift, [&](int half, int byte, hw::BoxOrigin origin) {
      if (half != Recipe::cluster_rank()) return;
      hw::tma_multicast(stage.weights[half] + byte, *weight_maps_[half], origin, filled, blocks);
    });
  }

  // Calls body(half, byte within the staged half, origin), for the columns `shift` further on.
  template <class Body>
  DEVICE void for_each_box(int step, int shift, Body&& body) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = halves[half].first_column + shift, matrix = halves[half].matrix;
      if (Recipe::kStepDepth == kSquareBox && depth_first_) {
#pragma unroll
        for (int column = 0; column < Recipe::kHalfColumns; column += kSquareBox) {
          body(half, column * hw::kBoxBytes, {2 * (first + column), step * kSquareBox, matrix});
        }
      } else {
        body(half, 0, {step * Recipe::kWeightBytes, first, matrix});
      }
    }
  }

  bool depth_first_;
  int columns_apart_;  // Those of the two blocks of a cluster
  const TiledRows* rows_;
  int first_row_, stage_bytes_;
  const hw::TensorMap *row_map_, *weight_maps_[2];
};

}  // namespace megamoe::moe
