// The main loop's Format for FP8 with one scale for each row of A and each half of B, per step.
#pragma once

#include "sm90/mainloop.h"

namespace megamoe {

template <Dtype kA = Dtype::kE4m3, Dtype kB = Dtype::kE4m3>
struct BlockScaled {
  static constexpr bool kOverlapsSteps = false;

  template <int kRows>
  struct alignas(16) Scales {
    hw::InShared<float> rows[kRows];
    hw::InShared<float> halves[2];
  };

  // What one loader lane copies at the next step.
  class ScaleSource {
   public:
    // A's scales are [steps, rows_stride], from the tile's first row. A half's are [steps].
    DEVICE ScaleSource(const float* rows, int rows_stride, const float* half0, const float* half1)
        : rows_(rows + 4 * hw::lane_idx()),
          half_(hw::lane_idx() == 0 ? half0 : half1),
          rows_stride_(rows_stride) {}

   private:
    friend BlockScaled;
    const float *rows_, *half_;
    int rows_stride_;
  };

  template <int kRows>
  static DEVICE void fetch_scales(Scales<kRows>& scales, ScaleSource& source) {
    const int lane = hw::lane_idx();
    if (lane < kRows / 4) hw::copy_async<16>(scales.rows + 4 * lane, source.rows_);
    if (lane < 2) hw::copy_async<4>(scales.halves + lane, source.half_);
    source.rows_ += source.rows_stride_;
    source.half_ += 1;
  }

  // FP8 wgmma keeps only about 13 bits of its accumulator, so each step's product goes to a fresh
  // one and joins the f32 totals afterwards. The halves take turns, since two would not fit.
  template <int kHalves, int kValues, class StageScales, class Release>
  static DEVICE void multiply(float (&totals)[kHalves][kValues], BoxDescriptor a,
                              const BoxDescriptor (&b)[2], const StageScales& scales, int first_row,
                              Release&& release) {
    const float row_scales[2] = {scales.rows[first_row + fragment_row(0)],
                                 scales.rows[first_row + fragment_row(1)]};
    const float half_scales[2] = {scales.halves[0], scales.halves[1]};
    float product[kValues];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      hw::pin(product);
      hw::wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < BoxDescriptor::kSlices; ++slice) {
        hw::wgmma<kA, kB>(product, a.slice(slice), b[half].slice(slice), slice > 0);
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
