// Where the operands of one pass over a tile lie. The rows are pooled tokens or intermediates. The
// weights' halves are gate and up, or neighbouring columns of down.
#pragma once

#include "gpu/moe/schedule.h"
#include "sm90/moe/params.h"
#include "sm90/products/block_scaled.h"

namespace megamoe::moe {

DEVICE const Projection& weights_of(const Layer& layer, const Tile& tile, int half) {
  const ExpertStack& stack = layer.stack(tile.stack);
  return tile.kind == Tile::kDown ? stack.down : half == 0 ? stack.gate : stack.up;
}

template <class Format>
DEVICE int first_column_of(const Tile& tile, int pass, int half) {
  return tile.first_column + (tile.kind == Tile::kDown ? half : pass) * Format::kHalfColumns;
}

template <class Format>
class TileOperands {
 public:
  const Weights* const halves[2];
  const int matrix, first_columns[2];

  DEVICE TileOperands(const Params& params, const Tile& tile, int pass)
      : halves{&weights_of(params, tile, 0), &weights_of(params, tile, 1)},
        matrix(tile.matrix),
        first_columns{first_column_of<Format>(tile, pass, 0),
                      first_column_of<Format>(tile, pass, 1)},
        depth_first_(params.problem.format.depth_first) {
    const StackMaps& maps = params.maps[tile.stack];
    const bool down = tile.kind == Tile::kDown;
    rows_ = down ? &params.buffers.intermediates[tile.stack] : &params.buffers.pool;
    first_row_ = down ? tile.intermediate_row : tile.pool_row;
    row_map_ = down ? &maps.intermediates : &params.pool_map;
    weight_maps_[0] = down ? &maps.down : &maps.gate;
    weight_maps_[1] = down ? &maps.down : &maps.up;
  }

  DEVICE RowScaleSource<Format::kRows> row_scales() const {
    return {rows_->scales + first_row_, rows_->capacity};
  }

  // For one lane. In a cluster, each block loads one half of the weights for both.
  DEVICE void load(int step, typename Format::Stage& stage, hw::Barrier& filled) const {
    hw::arrive_expecting(filled, sizeof(stage));
#pragma unroll
    for (int box = 0; box < Format::kRowBoxes; ++box) {
      const int byte = (step * Format::kRowBoxes + box) * hw::kBoxBytes;
      hw::tma_load(stage.rows[box], *row_map_, {byte, first_row_, 0}, filled);
    }
    for_each_box(step, [&](int half, int byte, hw::BoxOrigin origin) {
      uint8_t* staged = stage.weights[half] + byte;
      if constexpr (Format::kClusterSize == 1) {
        hw::tma_load(staged, *weight_maps_[half], origin, filled);
      } else if (half == Format::cluster_rank()) {
        hw::tma_multicast(staged, *weight_maps_[half], origin, filled, Format::kClusterSize);
      }
    });
  }

  // Starts one step's weights on their way to L2.
  DEVICE void prefetch(int step) const {
    for_each_box(step, [&](int half, int, hw::BoxOrigin origin) {
      hw::tma_prefetch(*weight_maps_[half], origin);
    });
  }

 private:
  // Calls body(half, byte within the staged half, origin).
  template <class Body>
  DEVICE void for_each_box(int step, Body&& body) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (Format::kStepDepth == kSquareBox && depth_first_) {
#pragma unroll
        for (int column = 0; column < Format::kHalfColumns; column += kSquareBox) {
          body(half, column * hw::kBoxBytes,
               {2 * (first_columns[half] + column), step * kSquareBox, matrix});
        }
      } else {
        body(half, 0, {step * Format::kWeightBytes, first_columns[half], matrix});
      }
    }
  }

  bool depth_first_;
  const TiledRows* rows_;
  int first_row_;
  const hw::TensorMap *row_map_, *weight_maps_[2];
};

}  // namespace megamoe::moe
