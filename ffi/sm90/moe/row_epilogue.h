// What a math warp does with its 16 rows of a finished tile.
#pragma once

#include "sm90/moe/tile_results.h"
#include "sm90/row_store.h"

namespace megamoe::moe {

template <class Format>
class RowEpilogue {
  static constexpr RowForm kForm = Format::kRowForm;
  static constexpr int kValues = Format::kHalfValues;
  using Totals = typename Format::Totals;

 public:
  using Staging = RowStore::Staging[Format::kMathWarps];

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

  DEVICE void finish_down(Totals& totals) {
    if (first_row_ >= tile_.rows) return;
    add_biases(totals, 0);
    RowStore rows(staging_, own_row_);
    with_result_dtype<kForm>(layer_, [&](auto type) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int first = tile_.first_column + half * Format::kHalfColumns;
        rows.store<decltype(type)::value>(totals[half], first, layer_.problem.shape.hidden - first);
      }
    });
  }

  DEVICE void finish_gate_up(Totals& totals, int pass) {
    if (first_row_ >= tile_.rows) return;
    add_biases(totals, pass);
    activate(totals[0], totals[1], layer_.problem.activation);
#pragma unroll
    for (int i = 0; i < kValues; ++i) intermediates_[pass * kValues + i] = totals[0][i];
    if (pass < Format::kGateUpPasses - 1) return;

    if constexpr (kForm.scaled) divide_by_scales();
    RowStore rows(staging_, own_row_);
    const int columns = layer_.stack(tile_.stack).intermediate - tile_.first_column;
    with_row_dtype<kForm>(layer_, [&](auto type) {
      rows.store<decltype(type)::value>(intermediates_, tile_.first_column, columns);
    });
  }

 private:
  DEVICE void add_biases(Totals& totals, int pass) const {
    for_each_bias<Format>(layer_, tile_, pass, [&](int half, const float* biases, int columns) {
#pragma unroll
      for (int pair = 0; pair < kValues / 4; ++pair) {
        if (8 * pair >= columns) continue;
        using Pair = hw::Vector<float, 2>;
        const Pair both =
            hw::load_constant(reinterpret_cast<const Pair*>(biases + fragment_column(pair)));
#pragma unroll
        for (int i = 0; i < 4; ++i) totals[half][value_idx(pair, 0) + i] += both.at[i % 2];
      }
    });
  }

  // The tile's columns are one scale block of each row.
  DEVICE void divide_by_scales() {
    float amax[2] = {}, inverse[2];
#pragma unroll
    for (int i = 0; i < Format::kGateUpPasses * kValues; ++i) {
      amax[row_of_value(i)] = hw::max_nan(amax[row_of_value(i)], fabsf(intermediates_[i]));
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float scale = block_scale<4>(amax[i]);
      store_intermediate_scale(layer_, tile_, first_row_ + fragment_row(i), scale);
      inverse[i] = hw::fast_reciprocal(scale);
    }
#pragma unroll
    for (int i = 0; i < Format::kGateUpPasses * kValues; ++i) {
      intermediates_[i] *= inverse[row_of_value(i)];
    }
  }

  const Layer& layer_;
  const Tile& tile_;
  RowStore::Staging& staging_;
  int first_row_;
  void* own_row_;
  float intermediates_[Format::kGateUpPasses * kValues];
};

}  // namespace megamoe::moe
