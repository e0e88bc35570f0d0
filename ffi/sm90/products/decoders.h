// Turns 8 neighbouring weights, each a code times a scale, into the 16-bit type of the rows. Word j
// of the result holds weights j and j + 4. With 4-bit codes, the scale must be in that type's
// range.
#pragma once

#include "gpu/elements.h"

namespace megamoe {

template <Dtype kCodes, Dtype kRows>
class Decoder;

template <Dtype kRows>
DEVICE uint32_t twice(float value) {
  return pack<kRows>(value, value);
}

template <Dtype kRows>
class Decoder<Dtype::kS4, kRows> {
 public:
  // The scale is kept as the sum of two 16-bit values, since rounding it would bias a whole group.
  DEVICE explicit Decoder(float scale) : high_(twice<kRows>(scale)) {
    low_ = twice<kRows>(scale - Packed<kRows, 2>{{high_}}[0]);
  }

  DEVICE void decode(const uint32_t* codes, uint32_t (&pairs)[4]) const {
    // The float whose last place is worth 1, plus 8. Flipping a code's sign bit adds 8 to it too.
    constexpr uint32_t kOffset = kRows == Dtype::kF16 ? 0x64086408 : 0x43084308;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t raised = hw::mask_and_flip(codes[0] >> (4 * j), 0x000f000f, kOffset);
      const uint32_t values = hw::subtract_pairs<kRows>(raised, kOffset);
      pairs[j] = hw::fma_pairs<kRows>(values, high_, hw::multiply_pairs<kRows>(values, low_));
    }
  }

 private:
  uint32_t high_, low_;
};

// For e8m0 scales, which need no rounding.
template <Dtype kRows>
class Decoder<Dtype::kE2m1, kRows> {
 public:
  DEVICE explicit Decoder(float scale) : scale_(twice<kRows>(scale)) {}

  // A code's bits go to a float's sign, the foot of its exponent and the top of its fraction. That
  // float is the code's value times the least normal one, also for the subnormal code.
  DEVICE void decode(const uint32_t* codes, uint32_t (&pairs)[4]) const {
    constexpr uint32_t kInverseLeastNormal = kRows == Dtype::kF16 ? 0x74007400 : 0x7e807e80;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int place = j % 2 * 4;
      const uint32_t two = (codes[0] >> (j / 2 * 8)) & (0x000f000f << place);
      const uint32_t tiny =
          kRows == Dtype::kF16
              ? ((two << (12 - place)) & 0x80008000) | ((two << (9 - place)) & 0x0e000e00)
              : (two * (0x1040 >> place)) &
                    0x81c081c0;  // Both shifts at once: they do not overlap.
      const uint32_t values = hw::multiply_pairs<kRows>(tiny, kInverseLeastNormal);
      pairs[j] = hw::multiply_pairs<kRows>(values, scale_);
    }
  }

 private:
  uint32_t scale_;
};

// 8-bit weights arrive half as fast, which leaves time to go through f32.
template <Dtype kCodes, Dtype kRows>
  requires(bits_of(kCodes) == 8)
class Decoder<kCodes, kRows> {
 public:
  DEVICE explicit Decoder(float scale) : scale_(scale) {}

  DEVICE void decode(const uint32_t* codes, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      pairs[j] = pack<kRows>(value(codes[0], j) * scale_, value(codes[1], j) * scale_);
    }
  }

 private:
  static DEVICE float value(uint32_t word, int byte) {
    if constexpr (kCodes == Dtype::kE4m3) return Packed<kCodes, 4>{{word}}[byte];
    // The byte, plus 128, becomes the last places of 2^23.
    const uint32_t raised = hw::pick_bytes(word ^ 0x80808080, 0x4b000000, 0x7440 | byte);
    return hw::bit_cast<float>(raised) - float((1 << 23) + 128);
  }

  float scale_;
};

}  // namespace megamoe
