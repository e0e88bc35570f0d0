// Stores a product's rows, a block of 128 channels at a time.
#pragma once

#include <algorithm>

#include "cpu/instruction_sets.h"
#include "cpu/vector/conversions.h"

namespace megamoe::cpu {
namespace {

// Channels past the end of a row are zero.
struct Block {
  alignas(Floats) float values[kScaleBlock];

  Block() = default;

  MEGAMOE_INLINE Block(const void* array, Dtype dtype, int64_t first, int channels) {
    if (channels < kScaleBlock) std::fill(values, values + kScaleBlock, 0.0f);
    load_floats(array, dtype, first, channels, values);
  }

  MEGAMOE_INLINE Floats operator[](int first) const { return load<Floats>(values + first); }

  void multiply_by(float factor) {
    update([=](Floats x) { return x * factor; });
  }

  // In the same order at every vector width.
  float dot(const Block& other) const {
    constexpr int kSums = 16;
    Floats sums[kSums / kLanes] = {};
    for (int i = 0; i < kScaleBlock; i += kLanes) sums[i % kSums / kLanes] += (*this)[i] * other[i];
    Vector<float, 4> fours[4];
    std::memcpy(fours, sums, sizeof(fours));
    const Vector<float, 4> sum = (fours[0] + fours[1]) + (fours[2] + fours[3]);
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
  }

  // Gives the scale. In an 8-bit dtype, the values become those of the codes.
  float round_to(Dtype dtype) {
    if (dtype == Dtype::kE4m3) return quantize<round_to_e4m3>(kInverseE4m3Max);
    if (dtype == Dtype::kS8) return quantize<round_to_int8>(1.0f / 127);
    FloatDtypes::choose(
        dtype, [&]<Dtype kDtype>() { update([](Floats x) { return rounded(x, kDtype); }); });
    return 1.0f;
  }

 private:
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

// As most rows of a training step are. They need only be copied.
inline bool is_plain_bf16(const Input& input) {
  return input.dtype == Dtype::kBf16 && !input.scales &&
         (input.rounded_to == Dtype::kBf16 || input.rounded_to == Dtype::kF32);
}

void store_row(const Input& input, int64_t input_row, const Rows& rows, int row, int first_block,
               Output copy) {
  const int num_blocks = ceil_div(input.width, kScaleBlock);
  const int64_t source = source_of(input, input_row);
  const bool is_ready =
      is_plain_bf16(input) && rows.product->takes_bf16_in_order && !rows.have_sums && !copy.values;
  for (int block_idx = 0; block_idx < num_blocks; ++block_idx) {
    const int first = block_idx * kScaleBlock,
              channels = std::min(input.width - first, +kScaleBlock);
    const int64_t start = source * input.width + first;
    if (is_ready && channels == kScaleBlock) {
      RowBlock<uint16_t>& block = rows.at<uint16_t>(first_block + block_idx, row);
      block.scale = input.scale;
      const uint16_t* values = static_cast<const uint16_t*>(input.values) + start;
      MEGAMOE_UNROLL for (int i = 0; i < kScaleBlock; i += 2 * kLanes) {
        store(block.operands + i, load<Bytes>(values + i));
      }
      continue;
    }
    Block block(input.values, input.dtype, start, channels);
    const float scale = input.scales ? input.scales[source * num_blocks + block_idx]
                                     : block.round_to(input.rounded_to) * input.scale;
    rows.product->store_block(rows, first_block + block_idx, row, block.values, scale);
    if (copy.values) {
      block.multiply_by(scale);
      const int64_t target = int64_t{row} * copy.width + first_block * kScaleBlock + first;
      store_floats(copy.values, copy.dtype, target, channels, block.values);
    }
  }
}

}  // namespace
}  // namespace megamoe::cpu
