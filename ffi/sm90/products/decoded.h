// Quantised weights by 16-bit rows. The weights are decoded into registers and multiplied from
// there, so the product comes out transposed, and the rows must be permuted as RowBlock has it.
#pragma once

#include "sm90/products/decoders.h"
#include "sm90/products/thread_codes.h"

namespace megamoe {

// A step has four turns, each of half the columns and half the depth. One turn's weights are
// decoded while the tensor cores read the last one's.
template <Dtype kCodes, Dtype kRows>
class Decoded {
 public:
  static constexpr bool kOverlapsSteps = true;

  DEVICE explicit Decoded(const Weights& weights) : scales_(weights) {}

  template <int kValues, class Stage, int kColumns, class Release>
  DEVICE void multiply(float (&totals)[2][kValues], const Stage& stage,
                       const ColumnScales<kColumns>& staged, int math_warp, Release&& release) {
    scales_.next_step();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Codes codes(stage.weights[half], math_warp);
      const auto decoder_of = [&](int idx) {
        const int column = half * kColumns / 2 + Codes::column(math_warp, idx);
        return Decoder<kCodes, kRows>(kCodes == Dtype::kE2m1
                                          ? from_e8m0(scales_.exponent(staged, column))
                                          : scales_.value(staged, column));
      };
      const Decoder<kCodes, kRows> decoders[2] = {decoder_of(0), decoder_of(1)};
      if (half == 1) hw::fence_proxy_shared();  // TMA is to overwrite the codes that we have read.
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        decode(codes, decoders, box);
        // With two turns in flight, ptxas would serialise the wgmmas of the larger tiles.
        hw::wgmma_wait<0>();
        if (half == 0 && box == 0) release();
        hw::wgmma_fence();
        const BoxDescriptor rows(stage.rows[box]);
#pragma unroll
        for (int slice = 0; slice < BoxDescriptor::kSlices; ++slice) {
          hw::wgmma_from_registers<kRows>(totals[half], weights_[box][slice], rows.slice(slice),
                                          true);
        }
        hw::wgmma_commit();
      }
    }
  }

 private:
  using Codes = ThreadCodes<bits_of(kCodes)>;

  DEVICE void decode(const Codes& codes, const Decoder<kCodes, kRows> (&decoders)[2], int box) {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
#pragma unroll
      for (int idx = 0; idx < 2; ++idx) {
        uint32_t pairs[4];
        decoders[idx].decode(codes.run(idx, 2 * box + run), pairs);
#pragma unroll
        for (int j = 0; j < 4; ++j) weights_[box][2 * run + j / 2][j % 2 * 2 + idx] = pairs[j];
      }
    }
#pragma unroll
    for (auto& slice : weights_[box]) hw::pin(slice);
  }

  ColumnScaleReader scales_;
  uint32_t weights_[2][BoxDescriptor::kSlices][4];
};

}  // namespace megamoe
