// How a kernel keeps rows of activations in memory.
#pragma once

#include "common/arithmetic.h"

namespace megamoe {

struct RowForm {
  // e4m3 with a scale for each block of 128 channels, and not bf16 or f16.
  bool scaled;
  // Whole blocks, each in the order in which threads decode weights: see RowBlock. Such
  // weights are the first operand of their product, so its tiles come out transposed.
  bool permuted;

  constexpr int bytes(int channels) const {
    return (permuted ? round_up(channels, kScaleBlock) : channels) * (scaled ? 1 : 2);
  }
  constexpr int scales(int channels) const { return scaled ? ceil_div(channels, kScaleBlock) : 0; }
};

}  // namespace megamoe
