// 16-bit and int8 products with no scale along the depth, which stay in the accumulator to the end.
#pragma once

#include "sm90/mainloop.h"

namespace megamoe {

// The next step's wgmmas are issued before this step's have finished. Each spans the whole tile, or
// one of kParts: ptxas holds an instruction to the registers that a thread starts with.
template <Dtype kType, hw::Major kMajor, hw::Major kRowsMajor = hw::Major::kDepth, int kParts = 1>
struct Unscaled {
  static constexpr bool kOverlapsSteps = true;

  template <class Total, int kHalves, int kValues, class Stage, class Scales, class Release>
  DEVICE void multiply(Total (&totals)[kHalves][kValues], const Stage& stage, const Scales&,
                       int math_warp, Release&& release) {
    const BoxDescriptor rows = stage.rows_of(math_warp);
    auto& parts = reinterpret_cast<Total(&)[kParts][kHalves * kValues / kParts]>(totals);
    hw::wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < BoxDescriptor::kSlices; ++slice) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const BoxDescriptor weights(stage.weights[part]);
        hw::wgmma<kType, kType, kMajor, kRowsMajor>(parts[part], rows.slice<kRowsMajor>(slice),
                                                    weights.slice<kMajor>(slice), true);
      }
    }
    hw::wgmma_commit();
    hw::wgmma_wait<1>();
    release();
  }
};

}  // namespace megamoe
