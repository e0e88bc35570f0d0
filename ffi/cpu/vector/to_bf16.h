// Decoders into pairs of bf16, in which every 8-bit and 4-bit code is a normal number or zero.
//
// `Isa` lends `look_up_words`, for a table of 32 entries, and `look_up_128_bytes`. Both ignore the
// bits of an index that the table has no use for.
#pragma once

#include "cpu/vector/decoder.h"

namespace megamoe::cpu {
namespace {

using Bf16 = uint16_t;

constexpr Bf16 exactly_bf16(float value) { return std::bit_cast<uint32_t>(value) >> 16; }

// Looks up the low and the high byte of each magnitude apart.
template <class Isa, Bf16 (*kMagnitude)(int)>
struct ByteTableDecoder : DecoderBase<2> {
  static constexpr auto kLow = tabulate<uint8_t, 128>([](int i) { return kMagnitude(i) & 0xFF; });
  static constexpr auto kHigh = tabulate<uint8_t, 128>([](int i) { return kMagnitude(i) >> 8; });
  static constexpr bool kSplitPacks = true;
  Bytes low, high;

  MEGAMOE_INLINE void look_up(Bytes magnitudes, Bytes signs) {
    low = Isa::look_up_128_bytes(kLow.data(), magnitudes);
    high = Isa::look_up_128_bytes(kHigh.data(), magnitudes) | (signs & 0x80);
  }

  MEGAMOE_INLINE Bits operator[](int step) const {
    return Bits(step ? zip<uint8_t, 1>(low, high) : zip<uint8_t, 0>(low, high));
  }
};

template <class Isa>
struct Decoder<Isa, Bf16Codes, Bf16> : Unchanged {
  using Unchanged::Unchanged;
};

constexpr Bf16 e4m3_magnitude(int code) {
  if (code == 0x7F) return kQuietNan >> 16;
  if (code < 8) return exactly_bf16(code * E4m3::kLeastSubnormal);
  return ((code << E4m3::kDroppedBits) + E4m3::kRebias) >> 16;
}

template <class Isa>
struct Decoder<Isa, E4m3Codes, Bf16> : ByteTableDecoder<Isa, e4m3_magnitude> {
  MEGAMOE_INLINE explicit Decoder(Bits packs) { this->look_up(Bytes(packs), Bytes(packs)); }
};

constexpr Bf16 int8_magnitude(int size) { return exactly_bf16(size); }

template <class Isa>
struct Decoder<Isa, Int8Codes, Bf16> : ByteTableDecoder<Isa, int8_magnitude> {
  MEGAMOE_INLINE explicit Decoder(Bits packs) {
    const Bytes codes = Bytes(packs), sizes = codes < -codes ? codes : -codes;
    this->look_up(sizes, codes);
    // The tables take 128 for 0, which has the same low byte.
    this->high = sizes == 128 ? Bytes{} + uint8_t{exactly_bf16(-128) >> 8} : this->high;
  }
};

template <class Isa, FourBit Codes>
struct Decoder<Isa, Codes, Bf16> : DecoderBase<4> {
  static constexpr float kUnit = Codes::kUnit;
  static constexpr bool kStrided = true;
  static constexpr auto kTable =
      tabulate<Bf16, 32>([](int code) { return exactly_bf16(Codes::kIntegers[code % 16]); });
  Bits packs;

  MEGAMOE_INLINE explicit Decoder(Bits packs) : packs(packs) {}

  MEGAMOE_INLINE Bits operator[](int step) const {
    return Bits(Isa::look_up_words(load<Words>(&kTable), Words(packs >> 4 * step)));
  }
};

}  // namespace
}  // namespace megamoe::cpu
