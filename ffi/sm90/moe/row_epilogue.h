// What a math warp does with its 16 rows of a finished tile.
#pragma once

#include "sm90/moe/tile_operands.h"
#include "sm90/row_store.h"

namespace megamoe::moe {

template <class Recipe>
class RowEpilogue {
  static constexpr RowForm kForm = Recipe::kRowForm;
  static constexpr int kValues = Recipe::kHalfValues;
  using Totals = typename Recipe::Totals;

 public:
  using Staging = RowStore::Staging[Recipe::kMathWarps];

  static DEVICE bool has_work(const Tile& tile, int warp) {
    return warp / 4 * kWarpgroupRows < tile.rows;
  }

  // Made before the main loop, which then hides the read of the rows' addresses.
  DEVICE RowEpilogue(const Layer& layer, const Tile& tile, Staging& staging, int warp)
      : layer_(layer),
        tile_(tile),
        staging_(staging[warp]),
        first_row_(warp * kWarpRows),
        own_row_(destination(layer, tile, first_row_ + hw::lane_idx() % kWarpRows)) {}

  DEVICE bool has_rows() const { return first_row_ < tile_.rows; }

  // Weights that wgmma reads directly have no outer scale.
  DEVICE void scale_and_bias(float (&values)[kValues], const TileHalf& half) const {
    if (!half.weights.bias) return;
#pragma unroll
    for (int pair = 0; pair < kValues / 4; ++pair) {
      if (8 * pair >= half.columns_left()) continue;
      using Pair = hw::Vector<float, 2>;
      const Pair both =
          hw::load_constant(reinterpret_cast<const Pair*>(half.biases() + fragment_column(pair)));
#pragma unroll
      for (int i = 0; i < 4; ++i) values[value_idx(pair, 0) + i] += both.at[i % 2];
    }
  }

  DEVICE void store_results(const Totals& totals) {
    RowStore rows(staging_, own_row_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = tile_.first_column + half * Recipe::kHalfColumns;
      rows.store<kForm.results()>(totals[half], first, layer_.problem.shape.hidden - first);
    }
  }

  DEVICE void keep(const float (&values)[kValues], const TileHalf& half) {
    const int row = first_row_ + hw::lane_idx() % kWarpRows;
    RowStore rows(staging_, kept_part(layer_, tile_, half, row));
    with_backward_dtype<kForm>(layer_, [&](auto type) {
      rows.store<decltype(type)::value>(values, 0, half.columns_left());
    });
  }

  DEVICE void store_intermediates(float (&values)[kValues], int first_column) {
    if constexpr (Recipe::kSplitsBlocks) {
      float block[2 * kValues];
      if (join_halves(values, first_column, block))
        store(block, first_column / kScaleBlock * kScaleBlock);
    } else {
      store(values, first_column);
    }
  }

 private:
  // A block's scale needs both of its halves. Each tile leaves its own in memory, and the warp that
  // finishes second takes the whole block, so neither waits. False for the first.
  DEVICE bool join_halves(const float (&own)[kValues], int first_column,
                          float (&block)[2 * kValues]) const {
    static_assert(2 * Recipe::kHalfColumns == kScaleBlock && BlockHalves::kRows == kWarpRows);
    using Four = hw::Vector<float, 4>;
    const BlockHalves& halves = layer_.buffers.halves;
    const int64_t rows_before = int64_t{tile_.row_tile} * Recipe::kRows + first_row_;
    const int64_t pair = rows_before / kWarpRows * halves.blocks + first_column / kScaleBlock;
    Four* fours = reinterpret_cast<Four*>(halves.values + pair * kWarpRows * kScaleBlock);
    const auto place = [&](int side, int i) {
      return fours + (side * kValues + i) / 4 * hw::kWarpSize + hw::lane_idx();
    };
    const int side = first_column / Recipe::kHalfColumns % 2;
    const bool has_other = (first_column ^ Recipe::kHalfColumns) < intermediate();
    if (has_other) {
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        hw::store(place(side, i), Four{own[i], own[i + 1], own[i + 2], own[i + 3]});
      }
      if (!is_second(halves.done + pair)) return false;
    }
#pragma unroll
    for (int i = 0; i < kValues; i += 4) {
      const Four other = has_other ? hw::load(place(1 - side, i)) : Four{};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        block[i + j] = side ? other.at[j] : own[i + j];
        block[kValues + i + j] = side ? own[i + j] : other.at[j];
      }
    }
    return true;
  }

  // Releases the warp's stores, and acquires those of the warp that came before.
  static DEVICE bool is_second(uint32_t* done) {
    hw::sync_warp();
    const bool first_lane = hw::lane_idx() == 0;
    const uint32_t earlier = first_lane ? hw::add_acquire_release<hw::Scope::kGpu>(done, 1) : 0;
    hw::sync_warp();
    return hw::shuffle(earlier, 0) > 0;
  }

  template <int kCount>
  DEVICE void store(float (&values)[kCount], int first_column) {
    if constexpr (kForm.scaled()) divide_by_scales(values, first_column);
    RowStore rows(staging_, own_row_);
    rows.store<kForm.dtype>(values, first_column, intermediate() - first_column);
  }

  // The values are one scale block of each row.
  template <int kCount>
  DEVICE void divide_by_scales(float (&values)[kCount], int first_column) const {
    float amax[2] = {}, inverse[2];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      amax[row_of_value(i)] = hw::max_nan(amax[row_of_value(i)], fabsf(values[i]));
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float scale = block_scale<4>(amax[i]);
      store_intermediate_scale(layer_, tile_, first_row_ + fragment_row(i), first_column, scale);
      inverse[i] = hw::fast_reciprocal(scale);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= inverse[row_of_value(i)];
  }

  DEVICE int intermediate() const { return layer_.stack(tile_.stack).intermediate; }

  const Layer& layer_;
  const Tile& tile_;
  RowStore::Staging& staging_;
  int first_row_;
  void* own_row_;
};

}  // namespace megamoe::moe
