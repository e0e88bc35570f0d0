// Brings the weights' scales or zero points, of any dtype and geometry, to a panel's form: f32, a
// column to a lane.
#pragma once

#include "cpu/vector/decoders.h"
#include "cpu/vector/packs.h"

namespace megamoe::cpu {
namespace {

using GridDtypes = Dtypes<Dtype::kBf16, Dtype::kE4m3, Dtype::kS4, Dtype::kE8m0, Dtype::kF16,
                          Dtype::kF32, Dtype::kS8>;

// A matrix's scales or zero points, as the codes of a smaller one. It is empty if they are null.
Weights grid_of(const Weights& matrix, const void* values, Dtype dtype) {
  if (!values) return {};
  return {.codes = values,
          .dtype = dtype,
          .columns = matrix.column_blocks(),
          .depth = matrix.groups(),
          .depth_first = matrix.depth_first};
}

// Those of a grid that apply to any weight in the area.
inline Window grid_in(const Weights& matrix, const void* values, Dtype dtype, const Area& area) {
  if (!values) return {};
  const int block_idx = area.first_column / matrix.block_columns;
  const int group_idx = area.first_depth / matrix.group;
  const Area cells = {block_idx, ceil_div(area.end_column(), matrix.block_columns) - block_idx,
                      group_idx, ceil_div(area.end_depth(), matrix.group) - group_idx};
  return codes_in(grid_of(matrix, values, dtype), cells);
}

// Each column's panels must come in the order of their depth.
class PanelGrid {
 public:
  // An absent grid is all ones.
  PanelGrid(const Weights& matrix, const void* values, Dtype dtype)
      : matrix_(matrix), grid_(grid_of(matrix, values, dtype)) {
    if (!values) {
      fill(values_[0], 1.0f);
      return;
    }
    span_ = std::min(matrix.group, +kScaleBlock);
    group_shift_ = std::countr_zero(unsigned(matrix.group));
    bytes_in_panel_ = kPanelColumns * (kScaleBlock / span_) * bits_ / 8;
  }

  int span() const { return span_; }

  // Requests a panel's share of another slab's grid. A few lines do better than one long burst.
  MEGAMOE_INLINE void advance(Prefetcher& prefetcher) const {
    request(prefetcher, bytes_in_panel_);
  }

  MEGAMOE_INLINE const float* of(const Area& area, Prefetcher& prefetcher) {
    if (!grid_.codes) return values_[0];
    const int first = area.first_depth >> group_shift_;
    const int end = ((area.end_depth() - 1) >> group_shift_) + 1;
    if (matrix_.block_columns > 1) {
      for (int idx = first; idx < end; ++idx) fill(values_of(idx), block_scale(area, idx));
    } else if (grid_.depth_first || (grid_.depth == 1 && bits_ >= 8)) {
      for (int idx = first; idx < end; ++idx) read_neighbours(area, idx);
    } else {
      GridDtypes::choose(grid_.dtype, [&]<Dtype kDtype>() MEGAMOE_INLINE_LAMBDA {
        read_transposed<ToF32<kDtype>>(area, end, prefetcher);
      });
    }
    return values_of(first);
  }

 private:
  static constexpr unsigned kMostSpans = kScaleBlock / kNvfp4Group;

  float* values_of(int group_idx) { return values_[group_idx % kMostSpans]; }

  static MEGAMOE_INLINE void fill(float* values, float value) {
    for (int i = 0; i < kPanelColumns; i += kLanes) store(values + i, splat(value));
  }

  float block_scale(const Area& area, int64_t group_idx) const {
    const int64_t block_idx = area.first_column / matrix_.block_columns;
    return static_cast<const float*>(
        grid_.codes)[grid_.depth_first ? group_idx * grid_.columns + block_idx
                                       : block_idx * grid_.depth + group_idx];
  }

  // Where the values of neighbouring columns are neighbours.
  void read_neighbours(const Area& area, int64_t group_idx) {
    float* values = values_of(group_idx);
    if (area.columns < kPanelColumns) fill(values, 0.0f);
    load_floats(grid_.codes, grid_.dtype, group_idx * grid_.columns + area.first_column,
                area.columns, values);
  }

  // Otherwise they are packed and decoded as codes are. A vector of each column, and often a pack,
  // serves the next panels too.
  template <class Decoder>
  MEGAMOE_INLINE void read_transposed(const Area& area, int end, Prefetcher& prefetcher) {
    if (area.first_column != packed_.first_column || end > packed_.end_depth()) {
      refill(area, end - 1, Decoder::kSplitPacks, prefetcher);
    }
    for (; decoded_end_ < end; decoded_end_ += Decoder::kSteps) {
      const Packs& packs = packs_[unsigned(decoded_end_) / Decoder::kSteps % kLanes];
      float* values = values_of(decoded_end_);
      MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        const Decoder decoder{Bits(packs[vector])};
        MEGAMOE_UNROLL for (int step = 0; step < Decoder::kSteps; ++step) {
          store(values + step * kPanelColumns + vector * kLanes,
                Floats(decoder[step]) * Decoder::kUnit);
        }
      }
    }
  }

  MEGAMOE_OUTLINE void refill(const Area& area, int group_idx, bool split, Prefetcher& prefetcher) {
    const int in_vector = 8 * kVectorBytes / bits_, first = group_idx / in_vector * in_vector;
    packed_ = {area.first_column, area.columns, first, std::min(in_vector, grid_.depth - first)};
    decoded_end_ = first;
    if (grid_.depth * bits_ % 8 != 0) return gather_nibbles(split);
    pack(grid_, packed_, packed_.depth, split, packs_, prefetcher);
  }

  // Where every other column starts inside a byte.
  void gather_nibbles(bool split) {
    const uint8_t* bytes = static_cast<const uint8_t*>(grid_.codes);
    const int64_t stride = grid_.depth, size = grid_.columns * stride / 2;
    for (int first = 0; first < packed_.depth; first += 8) {
      int64_t index = packed_.first_column * stride + packed_.first_depth + first;
      uint32_t words[kPanelColumns] = {};
      for (int column = 0; column < packed_.columns; ++column, index += stride) {
        const int64_t byte = index >> 1;
        uint64_t word = 0;
        if (byte + 8 <= size) [[likely]] {
          word = load<uint64_t>(bytes + byte);
        } else {
          for (int64_t last = size - 1; last >= byte; --last) word = word << 8 | bytes[last];
        }
        words[column] = word >> (index & 1) * 4;
      }
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        packs_[first / 8][vector] = split_if(split, load<Bytes>(words + vector * kLanes));
      }
    }
  }

  const Weights& matrix_;
  const Weights grid_;
  const int bits_ = bits_of(grid_.dtype);
  int span_ = kScaleBlock, group_shift_ = 0, bytes_in_panel_ = 0;
  Area packed_ = {};     // The part of the grid that is in `packs_`.
  int decoded_end_ = 0;  // The last groups before this one are in `values_`.
  Packs packs_[kLanes];
  alignas(Floats) float values_[kMostSpans][kPanelColumns];
};

}  // namespace
}  // namespace megamoe::cpu
