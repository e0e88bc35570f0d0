// Scales for each column of the weights and each group of their depth, as the user holds them.
//
// A column's scales for one step are 1 to 16 bytes, at any alignment. TMA cannot fetch those, so
// the loader copies the words that hold them, and each math thread picks its own out.
#pragma once

#include "common/moe_problem.h"
#include "sm90/mainloop.h"

namespace megamoe {

inline constexpr int kDecodedStepDepth = 128;

// Where in a column's scales those of a step lie. Columns 8 apart are aligned alike.
class ScaleWalk {
 public:
  DEVICE ScaleWalk(const Weights& weights, int column)
      : scale_bytes_(bytes_of(weights.scale_dtype)),
        group_shift_(hw::log2(weights.group)),
        last_group_((weights.depth - 1) >> group_shift_),
        skew_(weights.block_columns == 1 ? column * column_bytes() % 4 : 0) {}

  DEVICE int column_bytes() const { return (last_group_ + 1) * scale_bytes_; }
  DEVICE int skew() const { return skew_; }

  // From the word in which the column starts. Weights past the edge are zero, and take the last.
  DEVICE int byte_of(int weight_in_step) const {
    const int group = (depth_ + weight_in_step) >> group_shift_;
    return skew_ + (group < last_group_ ? group : last_group_) * scale_bytes_;
  }
  DEVICE int first_word() const { return byte_of(0) / 4u; }

  DEVICE void advance() { depth_ += kDecodedStepDepth; }

 private:
  int scale_bytes_, group_shift_, last_group_, skew_, depth_ = 0;
};

template <int kColumns>
struct ColumnScales {
  // Padded, so that the four lanes of a column read different banks.
  hw::InShared<uint32_t> words[kDecodedStepDepth / kMinGroup][kColumns + 8];
};

// The halves have scales of the same geometry.
template <class Config>
class ColumnScaleSource {
 public:
  using Staged = ColumnScales<Config::kColumns>;

  DEVICE ColumnScaleSource(const Weights* const (&halves)[2], int matrix,
                           const int (&first_columns)[2])
      : walk_(*halves[0], hw::lane_idx()) {
    const Weights& weights = *halves[0];
    const int shift = hw::log2(weights.block_columns);
    const int64_t first_block = int64_t{matrix} * (((weights.columns - 1) >> shift) + 1);
    // A lane's columns lie 32 apart, and their scales one stride, unless they share them.
    stride_ = shift ? 0 : hw::kWarpSize * walk_.column_bytes();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Weights past the edge are zero, so they repeat the scales of some that are inside.
      const int first = first_columns[half] < weights.columns ? first_columns[half] : 0;
      const int64_t block = first_block + ((first + hw::lane_idx()) >> shift);
      scales_[half] = static_cast<const uint8_t*>(halves[half]->scales) +
                      block * walk_.column_bytes() - walk_.skew();
      is_short_[half] = first + Config::kHalfColumns > weights.columns;
    }
  }

  DEVICE void fetch(Staged& staged) {
    static_assert(Config::kHalfColumns == 4 * hw::kWarpSize && kWidthMultiple == 2 * hw::kWarpSize);
    const int first = walk_.first_word(), last = walk_.byte_of(kDecodedStepDepth - 1) / 4u;
#pragma unroll 1
    for (int word = first; word <= last; ++word) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int half = i / 4, offset = (is_short_[half] ? i % 2 : i % 4) * stride_;
        hw::copy_async<4>(&staged.words[word - first][i * hw::kWarpSize + hw::lane_idx()],
                          scales_[half] + offset + 4 * word);
      }
    }
    walk_.advance();
  }

 private:
  ScaleWalk walk_;
  const uint8_t* scales_[2];
  int stride_;
  bool is_short_[2];  // It has only 64 columns.
};

// 2^-127 is subnormal in f32 and 255 is NaN, so both need the top bit of the fraction.
DEVICE float from_e8m0(uint32_t exponent) {
  return hw::bit_cast<float>(exponent << 23 | (exponent - 1 >= 254 ? 1 << 22 : 0));
}

// The scale in the low bits. Every reading is made and one is kept, which is quicker than a branch.
DEVICE float scale_value(uint32_t bits, Dtype dtype) {
  const float wide = hw::bit_cast<float>(bits << (dtype == Dtype::kBf16 ? 16 : 0));
  const float half = hw::f16_to_float(bits), power = from_e8m0(bits & 0xff);
  const float other = dtype == Dtype::kF16 ? half : wide;
  return dtype == Dtype::kE8m0 ? power : other;
}

// A math thread's scale for its 32 weights of each step, in any of its columns.
class ColumnScaleReader {
 public:
  DEVICE explicit ColumnScaleReader(const Weights& weights)
      : walk_(weights, fragment_row(0)),
        dtype_(weights.scale_dtype),
        first_weight_(hw::from_here_on(hw::lane_idx() % 4 * kMinGroup)) {}

  DEVICE void next_step() {
    byte_ = walk_.byte_of(first_weight_) - 4 * walk_.first_word();
    walk_.advance();
  }

  // For e8m0 scales.
  template <int kColumns>
  DEVICE uint32_t exponent(const ColumnScales<kColumns>& staged, int column) const {
    return bits(staged, column) & 0xff;
  }

  template <int kColumns>
  DEVICE float value(const ColumnScales<kColumns>& staged, int column) const {
    return scale_value(bits(staged, column), dtype_);
  }

 private:
  // The scale is in the low bits.
  template <int kColumns>
  DEVICE uint32_t bits(const ColumnScales<kColumns>& staged, int column) const {
    const uint32_t word = staged.words[byte_ / 4][column];
    return word >> 8 * (byte_ % 4);
  }

  ScaleWalk walk_;
  Dtype dtype_;
  int first_weight_;
  uint32_t byte_;
};

}  // namespace megamoe
