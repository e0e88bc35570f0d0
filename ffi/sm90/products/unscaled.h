// 16-bit and int8 products with no scale along the depth, which stay in the accumulator to the end.
#pragma once

#include "sm90/mainloop.h"

namespace megamoe {

// One wgmma spans the whole tile, and the next step's are issued before this step's have finished.
template <Dtype kType, hw::Major kMajor>
struct Unscaled {
  static constexpr bool kOverlapsSteps = true;

  template <class Total, int kHalves, int kValues, class Stage, class Scales, class Release>
  DEVICE void multiply(Total (&totals)[kHalves][kValues], const Stage& stage, const Scales&,
                       int math_warp, Release&& release) {
    const BoxDescriptor rows = stage.rows_of(math_warp), weights(stage.weights);
    auto& whole = reinterpret_cast<Total(&)[kHalves * kValues]>(totals);
    hw::wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < BoxDescriptor::kSlices; ++slice) {
      hw::wgmma<kType, kType, kMajor>(whole, rows.slice(slice), weights.slice<kMajor>(slice), true);
    }
    hw::wgmma_commit();
    hw::wgmma_wait<1>();
    release();
  }
};

}  // namespace megamoe
