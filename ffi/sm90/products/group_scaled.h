// As BlockScaled, but with a scale for every column, and kGroups of them in a step.
#pragma once

#include "sm90/mainloop.h"

namespace megamoe {

template <Dtype kA, Dtype kB, hw::Major kMajor, int kGroups, bool kScalesRows = true>
struct GroupScaled {
  static constexpr bool kOverlapsSteps = false;

  template <int kValues, class Stage, class Scales, class Release>
  DEVICE void multiply(float (&totals)[1][kValues], const Stage& stage, const Scales& scales,
                       int math_warp, Release&& release) {
    const BoxDescriptor a = stage.rows_of(math_warp), b(stage.weights);
    constexpr int kRows = std::extent_v<decltype(scales.rows)> / 2;
    constexpr int kSlices = BoxDescriptor::kSlices / kGroups;
    float product[kValues];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      hw::pin(product);
      hw::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kSlices; ++i) {
        const int slice = group * kSlices + i;
        hw::wgmma<kA, kB, kMajor>(product, a.slice(slice), b.slice<kMajor>(slice), i > 0);
      }
      hw::wgmma_commit();
      const auto* rows = scales.rows + group * kRows + math_warp * kWarpRows;
      const float row_scales[2] = {rows[fragment_row(0)], rows[fragment_row(1)]};
      hw::wgmma_wait<0>();
      hw::pin(product);
      add_scaled(totals[0], product, row_scales, scales.columns + group * 2 * kValues);
    }
    release();
  }

 private:
  template <int kValues>
  static DEVICE void add_scaled(float (&totals)[kValues], const float (&product)[kValues],
                                const float (&row_scales)[2],
                                const hw::InShared<float>* column_scales) {
#pragma unroll
    for (int pair = 0; pair < kValues / 4; ++pair) {
      using Pair = hw::Vector<float, 2>;
      const Pair both =
          *reinterpret_cast<const hw::InShared<Pair>*>(column_scales + fragment_column(pair));
#pragma unroll
      for (int i = value_idx(pair, 0); i < value_idx(pair + 1, 0); ++i) {
        const float value = kScalesRows ? product[i] * row_scales[row_of_value(i)] : product[i];
        totals[i] = fmaf(value, both.at[i % 2], totals[i]);
      }
    }
  }
};

}  // namespace megamoe
