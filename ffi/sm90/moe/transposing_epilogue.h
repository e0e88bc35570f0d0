// What the math warps do with a finished tile whose weights came from registers. Each warp holds 16
// columns of every row, so the rows are put together in shared memory, some at a time.
#pragma once

#include <numeric>

#include "gpu/meeting.h"
#include "gpu/row_block.h"
#include "sm90/moe/tile_operands.h"

namespace megamoe::moe {

template <class Recipe>
class TransposingEpilogue {
  static_assert(Recipe::kHalfColumns == kScaleBlock, "a half is one RowBlock of each row");
  static constexpr RowForm kForm = Recipe::kRowForm;
  static constexpr bool kScaled = kForm.scaled();
  static constexpr int kValues = Recipe::kHalfValues;
  static constexpr int kStagedRows =
      std::gcd(Recipe::kRows, Recipe::kMathThreads / RowBlock::kLanes);
  static_assert(kStagedRows * RowBlock::kLanes % hw::kWarpSize == 0, "whole warps take the rows");
  using Totals = typename Recipe::Totals;

 public:
  // Padded, so that neither the writes nor the reads of a warp share a bank.
  struct alignas(16) Staging {
    hw::InShared<float> rows[kStagedRows][kScaleBlock + 4];
  };

  static DEVICE bool has_work(const Tile& tile, int) { return tile.rows > 0; }

  DEVICE TransposingEpilogue(const Layer& layer, const Tile& tile, Staging& staging, int warp)
      : layer_(layer),
        tile_(tile),
        staging_(staging),
        first_column_(hw::from_here_on(warp) * kWarpRows) {}

  DEVICE bool has_rows() const { return true; }

  // The outer scale, where there is one. Columns past the edge are scaled by zero, since zero
  // points have made weights of their zero codes.
  DEVICE void scale_and_bias(float (&values)[kValues], const TileHalf& half) const {
    const float* outer_scales = half.weights.outer_scales;
    const bool inside = first_column_ < half.columns_left();
    if (!kScaled && (outer_scales || !inside)) {
      const float factor = inside ? hw::load_constant(outer_scales + half.matrix) : 0;
#pragma unroll
      for (float& value : values) value *= factor;
    }
    if (!half.weights.bias || !inside) return;
    const float both[2] = {hw::load_constant(half.biases() + first_column_ + fragment_row(0)),
                           hw::load_constant(half.biases() + first_column_ + fragment_row(1))};
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] += both[row_of_value(i)];
  }

  DEVICE void store_results(const Totals& totals) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = tile_.first_column + half * Recipe::kHalfColumns;
      const int columns = layer_.problem.shape.hidden - first;
      for_each_row(totals[half], destinations(), [&](RowBlock& block, int, uint8_t* row) {
        if (row) block.store<kForm.results()>(row + first * sizeof(uint16_t), columns);
      });
    }
  }

  DEVICE void keep(const float (&values)[kValues], const TileHalf& half) {
    const auto parts = [&](int row_idx) { return kept_part(layer_, tile_, half, row_idx); };
    for_each_row(values, parts, [&](RowBlock& block, int, uint8_t* part) {
      with_backward_dtype<kForm>(layer_, [&](auto type) {
        if (part) block.store<decltype(type)::value>(part, half.columns_left());
      });
    });
  }

  DEVICE void store_intermediates(const float (&values)[kValues], int first_column) {
    for_each_row(values, destinations(), [&](RowBlock& block, int row_idx, uint8_t* row) {
      if constexpr (kScaled) {
        const float scale = block.e4m3_scale(), inverse = hw::fast_reciprocal(scale);
        store_intermediate_scale(layer_, tile_, row_idx, first_column, scale);
#pragma unroll
        for (float& value : block.values) value *= inverse;
      }
      if (row) block.store_permuted<kForm.dtype>(row + first_column * bytes_of(kForm.dtype));
    });
  }

 private:
  DEVICE auto destinations() const {
    return [this](int row_idx) { return destination(layer_, tile_, row_idx); };
  }

  // Whole warps call body(block, row's index, address_of(row's index)), which may be null.
  template <class AddressOf, class Body>
  DEVICE void for_each_row(const float (&values)[kValues], AddressOf&& address_of, Body&& body) {
    const Team math = {kMathBarrier, Recipe::kMathThreads};
    const int thread = hw::from_here_on(hw::thread_idx());
    const int own = thread / unsigned{RowBlock::kLanes}, lane = thread % unsigned{hw::kWarpSize};
    const int first_column = thread / unsigned{hw::kWarpSize} * kWarpRows;
#pragma unroll
    for (int first = 0; first < Recipe::kRows; first += kStagedRows) {
      if (first >= tile_.rows) break;
      uint8_t* row = own < kStagedRows ? address_of(first + own) : nullptr;
      math.sync();  // The last rows have been read.
#pragma unroll
      for (int i = 0; i < kStagedRows / 2; ++i) {
        staging_.rows[fragment_column(i / 4, lane) + i % 2]
                     [first_column + fragment_row(row_of_value(i), lane)] = values[first / 2 + i];
      }
      math.sync();
      // The vote tells the compiler that no warp diverges ahead of the shuffles in `body`.
      if (hw::all_lanes(own >= kStagedRows)) continue;
      RowBlock block = staged_row(own);
      body(block, first + own, row);
    }
  }

  DEVICE RowBlock staged_row(int row) const {
    using Four = hw::Vector<float, 4>;
    Four fours[RowBlock::kRuns][2];
    const int first = RowBlock::first_channel(0);
#pragma unroll
    for (int run = 0; run < RowBlock::kRuns; ++run) {
      const auto* staged =
          reinterpret_cast<const hw::InShared<Four>*>(&staging_.rows[row][first + 32 * run]);
      fours[run][0] = staged[0], fours[run][1] = staged[1];
    }
    return hw::bit_cast<RowBlock>(fours);
  }

  const Layer& layer_;
  const Tile& tile_;
  Staging& staging_;
  int first_column_;
};

}  // namespace megamoe::moe
