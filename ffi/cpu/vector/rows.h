// Rounds tokens and intermediates to the rows' dtype, a block of 128 channels at a time.
#pragma once

#include <algorithm>

#include "common/arithmetic.h"
#include "cpu/product.h"
#include "cpu/vector/conversions.h"

namespace megamoe::cpu {
namespace {

// Channels past the end of a row are zero.
struct Block {
  alignas(Floats) float values[kScaleBlock];

  Block(const void* array, Dtype dtype, int64_t first, int channels_left) {
    if (channels_left < kScaleBlock) std::fill(values, values + kScaleBlock, 0.0f);
    load_floats(array, dtype, first, std::min(channels_left, +kScaleBlock), values);
  }

  // Gives the scale. In an 8-bit dtype, the values become those of the codes.
  float round_to(Dtype dtype) {
    if (dtype == Dtype::kE4m3) return quantize<round_to_e4m3>(kInverseE4m3Max);
    if (dtype == Dtype::kS8) return quantize<round_to_int8>(1.0f / 127);
    if (dtype == Dtype::kBf16) update([](Floats x) { return from_bf16(to_bf16(x)); });
    if (dtype == Dtype::kF16) update([](Floats x) { return from_f16(to_f16(x)); });
    return 1.0f;
  }

  void store_in(const Rows& rows, const Product& product, int block_idx, int row,
                float scale) const {
    product.store_block(rows, block_idx, row, values, scale);
    if (rows.sums) fill_sums(rows.sums_at(block_idx, row), scale);
  }

 private:
  // In the same order at every vector width.
  void fill_sums(float* sums, float scale) const {
    constexpr int kFirstQuarter = first_of_span(kMinGroup);
    for (int quarter = 0; quarter < 4; ++quarter) {
      Vector<float, 4> sum = {};
      for (int i = 0; i < kMinGroup; i += 4) {
        sum += load<decltype(sum)>(values + quarter * kMinGroup + i);
      }
      sums[kFirstQuarter + quarter] = ((sum[0] + sum[1]) + (sum[2] + sum[3])) * scale;
    }
    for (int i = kFirstQuarter - 1; i >= 0; --i) sums[i] = sums[2 * i + 1] + sums[2 * i + 2];
  }

  template <class Function>
  MEGAMOE_INLINE void update(Function function) {
    for (int i = 0; i < kScaleBlock; i += kLanes) {
      store(values + i, function(load<Floats>(values + i)));
    }
  }

  template <Floats (*kRound)(Floats)>
  float quantize(float inverse_of_largest_code) {
    const float scale = amax() * inverse_of_largest_code;
    update([&](Floats x) { return kRound(x / scale); });
    return scale;
  }

  float amax() const {
    // As integers, magnitudes keep their order and NaN is above them all.
    Ints largest = Ints(splat(kMinAmax));
    for (int i = 0; i < kScaleBlock; i += kLanes) {
      const Ints size = load<Ints>(values + i) & INT32_MAX;
      largest = size > largest ? size : largest;
    }
    int32_t amax = 0;
    for (int lane = 0; lane < kLanes; ++lane) amax = std::max(amax, +largest[lane]);
    return std::bit_cast<float>(amax);
  }
};

}  // namespace
}  // namespace megamoe::cpu
