// Brings the weights' scales, of any dtype and geometry, to a panel's form: f32, a column to a
// lane.
#pragma once

#include "cpu/vector/conversions.h"
#include "cpu/vector/packs.h"

namespace megamoe::cpu {
namespace {

class PanelScales {
 public:
  explicit PanelScales(const Weights& matrix) : matrix_(matrix) {
    if (!matrix.scales) {
      fill(scales_[0], 1.0f);
      return;
    }
    span_ = std::min(matrix.group, +kScaleBlock);
    group_shift_ = std::countr_zero(unsigned(matrix.group));
    groups_ = matrix.groups(), column_blocks_ = matrix.column_blocks();
    bits_ = bits_of(matrix.scale_dtype);
    bytes_in_panel_ = kPanelColumns * (kScaleBlock / span_) * bits_ / 8;
  }

  int span() const { return span_; }
  int bytes_in_panel() const { return bytes_in_panel_; }

  MEGAMOE_INLINE const float* of(const Area& area, Prefetcher& prefetcher) {
    if (!matrix_.scales) return scales_[0];
    const int first = area.first_depth >> group_shift_;
    const int count = ((area.end_depth() - 1) >> group_shift_) + 1 - first;
    if (matrix_.block_columns > 1) {
      for (int i = 0; i < count; ++i) fill(scales_[i], block_scale(area, first + i));
    } else if (matrix_.depth_first || groups_ == 1) {
      for (int i = 0; i < count; ++i) read_neighbours(area, first + i, scales_[i]);
    } else {
      read_transposed(area, first, count, prefetcher);
    }
    return scales_[0];
  }

 private:
  static MEGAMOE_INLINE void fill(float* scales, float value) {
    for (int i = 0; i < kPanelColumns; i += kLanes) store(scales + i, splat(value));
  }

  float block_scale(const Area& area, int64_t group_idx) const {
    const int64_t block_idx = area.first_column / matrix_.block_columns;
    return static_cast<const float*>(
        matrix_.scales)[matrix_.depth_first ? group_idx * column_blocks_ + block_idx
                                            : block_idx * groups_ + group_idx];
  }

  // Where the scales of neighbouring columns are neighbours.
  void read_neighbours(const Area& area, int64_t group_idx, float* scales) const {
    if (area.columns < kPanelColumns) fill(scales, 0.0f);
    load_floats(matrix_.scales, matrix_.scale_dtype,
                group_idx * matrix_.columns + area.first_column, area.columns, scales);
  }

  // Otherwise they are packed as codes are, a vector of each column at a time. That serves the
  // next panels too.
  MEGAMOE_INLINE void read_transposed(const Area& area, int first_group, int count,
                                      Prefetcher& prefetcher) {
    if (area.first_column != packed_.first_column || area.first_depth >= packed_.end_depth()) {
      pack(area, prefetcher);
    }
    const int first = first_group - (packed_.first_depth >> group_shift_);
    if (matrix_.scale_dtype == Dtype::kBf16) return unpack<Dtype::kBf16>(first, count);
    if (matrix_.scale_dtype == Dtype::kE8m0) return unpack<Dtype::kE8m0>(first, count);
    if (matrix_.scale_dtype == Dtype::kF16) return unpack<Dtype::kF16>(first, count);
    if (matrix_.scale_dtype == Dtype::kE4m3) return unpack<Dtype::kE4m3>(first, count);
    unpack<Dtype::kF32>(first, count);
  }

  MEGAMOE_OUTLINE void pack(const Area& area, Prefetcher& prefetcher) {
    packed_ = area;
    packed_.first_depth -= area.first_depth % matrix_.group;
    const int64_t reach = int64_t{matrix_.group} * (8 * kVectorBytes / bits_);
    packed_.depth = std::min<int64_t>(reach, matrix_.depth - packed_.first_depth);
    pack_one_vector(scales_in(matrix_, packed_), packs_, prefetcher);
  }

  template <Dtype kDtype>
  MEGAMOE_INLINE void unpack(int first, int count) {
    for (int i = 0; i < count; ++i) {
      MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        store(scales_[i] + vector * kLanes, unpacked<kDtype>(packs_, first + i, vector));
      }
    }
  }

  const Weights& matrix_;
  int span_ = kScaleBlock, group_shift_ = 0, groups_ = 0, column_blocks_ = 0, bits_ = 0;
  int bytes_in_panel_ = 0;
  alignas(Floats) float scales_[kScaleBlock / kNvfp4Group][kPanelColumns];
  Area packed_ = {};  // The weights whose scales are in `packs_`.
  Packs packs_[kLanes];
};

}  // namespace
}  // namespace megamoe::cpu
