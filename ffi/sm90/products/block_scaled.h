// FP8 by FP8, with one scale for each row and for each half of the columns, in every step.
#pragma once

#include "sm90/mainloop.h"

namespace megamoe {

// The rows' scales lie as [steps, stride], from the tile's first row.
template <int kRows>
class RowScaleSource {
 public:
  DEVICE RowScaleSource(const float* scales, int stride)
      : next_(scales + 4 * hw::lane_idx()), stride_(stride) {}

  DEVICE void fetch(hw::InShared<float> (&staged)[kRows]) {
    if (hw::lane_idx() < kRows / 4) hw::copy_async<16>(staged + 4 * hw::lane_idx(), next_);
    next_ += stride_;
  }

 private:
  const float* next_;
  int stride_;
};

template <int kRows>
class BlockScaleSource {
 public:
  struct alignas(16) Staged {
    hw::InShared<float> rows[kRows];
    hw::InShared<float> halves[2];
  };

  // A half's scales lie as [steps].
  DEVICE BlockScaleSource(RowScaleSource<kRows> rows, const float* half0, const float* half1)
      : rows_(rows), half_(hw::lane_idx() == 0 ? half0 : half1) {}

  DEVICE void fetch(Staged& staged) {
    rows_.fetch(staged.rows);
    if (hw::lane_idx() < 2) hw::copy_async<4>(staged.halves + hw::lane_idx(), half_);
    ++half_;
  }

 private:
  RowScaleSource<kRows> rows_;
  const float* half_;
};

template <Dtype kRows = Dtype::kE4m3, Dtype kWeights = Dtype::kE4m3>
struct BlockScaled {
  static constexpr bool kOverlapsSteps = false;

  // FP8 wgmma keeps only about 13 bits of its accumulator, so each step's product goes to a fresh
  // one and joins the f32 totals afterwards. The halves take turns, since two would not fit.
  template <int kHalves, int kValues, class Stage, class Scales, class Release>
  DEVICE void multiply(float (&totals)[kHalves][kValues], const Stage& stage, const Scales& scales,
                       int math_warp, Release&& release) {
    const BoxDescriptor rows = stage.rows_of(math_warp);
    const float row_scales[2] = {scales.rows[math_warp * kWarpRows + fragment_row(0)],
                                 scales.rows[math_warp * kWarpRows + fragment_row(1)]};
    const float half_scales[2] = {scales.halves[0], scales.halves[1]};
    float product[kValues];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const BoxDescriptor weights(stage.weights[half]);
      hw::pin(product);
      hw::wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < BoxDescriptor::kSlices; ++slice) {
        hw::wgmma<kRows, kWeights>(product, rows.slice(slice), weights.slice(slice), slice > 0);
      }
      hw::wgmma_commit();
      const float both[2] = {row_scales[0] * half_scales[half], row_scales[1] * half_scales[half]};
      hw::wgmma_wait<0>();
      hw::pin(product);
      if (half == kHalves - 1) release();
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        totals[half][i] = fmaf(product[i], both[row_of_value(i)], totals[half][i]);
      }
    }
  }
};

}  // namespace megamoe
