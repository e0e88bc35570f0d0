// Copies rows into boxes as TMA would, which itself can neither gather them nor stop at a group's
// end.
#pragma once

#include "common/ragged_problem.h"
#include "sm90/fragment.h"
#include "sm90/pipeline_plan.h"

namespace megamoe::ragged {

// For a whole warp: kLines rows of a 16-bit operand, from `first` on. All but `count` are zero.
template <int kLines>
class Lines {
 public:
  DEVICE Lines(const RaggedRows& rows, int first, int count) : rows_(rows) {
#pragma unroll
    for (int i = 0; i < kInLane; ++i) {
      const int line = i * hw::kWarpSize + own_lane();
      sources_[i] = line < count ? first + line : kNone;
    }
    if (!rows.indices) return;
    // Without a branch between them, the loads are on their way together.
#pragma unroll
    for (int& source : sources_) {
      const int token = token_of(source == kNone ? first : source);
      source = source == kNone ? kNone : token;
    }
  }

  // Fills kBoxes boxes that follow each other along the rows, with the 128-byte swizzle. Eight
  // lanes take each line, so that whole sectors move.
  template <int kBoxes>
  DEVICE void copy(void* boxes, int first_column) const {
    const unsigned lane = own_lane(), vector = lane % kVectors;
    const int column = first_column + vector * kInVector, columns_left = rows_.width - column;
    const auto* start = static_cast<const uint16_t*>(rows_.values) + column;
#pragma unroll
    for (int i = 0; i < kInLane; ++i) {
#pragma unroll 2
      for (int turn = 0; turn < kVectors; ++turn) {
        const unsigned line = turn * (hw::kWarpSize / kVectors) + lane / kVectors;
        const int source = hw::shuffle(sources_[i], line);
        const uint16_t* from = start + int64_t{source} * rows_.width;
        auto* to = static_cast<hw::Bytes16*>(boxes) + (i * hw::kWarpSize + line) * kVectors +
                   (vector ^ line % kVectors);
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
          const bool exists = source != kNone && box * kBoxSide < columns_left;
          hw::copy_staged(to + box * kLines * kVectors, from + box * kBoxSide, exists);
        }
      }
    }
  }

 private:
  static constexpr int kInLane = kLines / hw::kWarpSize, kNone = -1;
  static constexpr int kVectors = hw::kBoxBytes / 16, kInVector = kBoxSide / kVectors;

  DEVICE int token_of(int row) const {
    const int token = hw::load_constant(rows_.indices + row), last = rows_.num_tokens - 1;
    return token < 0 ? 0 : token < last ? token : last;
  }

  const RaggedRows& rows_;
  int sources_[kInLane];
};

}  // namespace megamoe::ragged
