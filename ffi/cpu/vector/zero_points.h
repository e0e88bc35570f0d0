// Zero points are linear, so no decoder sees them. A panel's codes are multiplied as they are, and
// each span's zero point times its scale and the row's sum is then taken off the totals.
#pragma once

#include "cpu/vector/packs.h"

namespace megamoe::cpu {
namespace {

// For a matrix that is not depth-first.
class PanelZeroPoints {
 public:
  explicit PanelZeroPoints(const Weights& matrix) : matrix_(matrix), bits_(bits_of(matrix.dtype)) {}

  MEGAMOE_OUTLINE void subtract(const Area& area, const Panel& panel, const ChosenRows& rows,
                                Totals totals) {
    const int first = area.first_depth >> std::countr_zero(unsigned(matrix_.group));
    const int count = ((area.depth - 1) >> std::countr_zero(unsigned(panel.span))) + 1;
    if (area.first_column != first_column_ || (first + count - first_group_) * bits_ > 32) {
      gather(area, first);
    }
    Floats offsets[kScaleBlock / kMinGroup][kPanelVectors];
    for (int span = 0; span < count; ++span) {
      const int bits_above = 32 - (first + span - first_group_ + 1) * bits_;
      MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        const Ints points =
            Ints(load<Bits>(words_ + vector * kLanes) << bits_above) >> (32 - bits_);
        const float* scales = panel.scales + span * kPanelColumns + vector * kLanes;
        offsets[span][vector] = to_floats(points) * load<Floats>(scales);
      }
    }
    const int first_sum = first_of_span(panel.span);
    for (int row = 0; row < rows.count; ++row) {
      const float* sums = rows.all.sums_at(panel.block_idx, rows.indices[row]) + first_sum;
      subtract_from_row(offsets, sums, count, totals[row]);
    }
  }

 private:
  static MEGAMOE_INLINE void subtract_from_row(const Floats (*offsets)[kPanelVectors],
                                               const float* sums, int count, float* total) {
    Floats left[kPanelVectors];
    MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
      left[vector] = load<Floats>(total + vector * kLanes);
    }
    for (int span = 0; span < count; ++span) {
      MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        left[vector] -= offsets[span][vector] * sums[span];
      }
    }
    MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
      store(total + vector * kLanes, left[vector]);
    }
  }

  // A word of each column, which serves the next panels too. Columns may start inside a byte, so
  // these cannot be packed as scales are.
  void gather(const Area& area, int first_group) {
    first_column_ = area.first_column, first_group_ = first_group;
    const uint8_t* bytes = static_cast<const uint8_t*>(matrix_.zero_points);
    const int64_t stride = int64_t{matrix_.groups()} * bits_, size = matrix_.columns * stride / 8;
    int64_t bit = area.first_column * stride + first_group * bits_;
    for (int column = 0, columns = area.columns; column < columns; ++column, bit += stride) {
      const int64_t byte = bit >> 3;
      uint64_t word = 0;
      if (byte + 8 <= size) [[likely]] {
        word = load<uint64_t>(bytes + byte);
      } else {
        for (int64_t last = size - 1; last >= byte; --last) word = word << 8 | bytes[last];
      }
      words_[column] = word >> (bit & 7);
    }
  }

  const Weights& matrix_;
  const int bits_;
  int first_column_ = -1, first_group_ = 0;
  alignas(Bits) uint32_t words_[kPanelColumns] = {};
};

}  // namespace
}  // namespace megamoe::cpu
