// Decoders into fours of bytes, for int8 rows.
//
// `Isa` lends `look_up_bytes`, for a table of 16 entries in each piece. With `kUnsignedWeights`,
// its multiply-add needs weights that are not negative, so each type's least value is taken off.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cpu/vector/decoder.h"

namespace megamoe::cpu {
namespace {

template <class Isa>
struct Decoder<Isa, Int8Codes, int8_t> : DecoderBase<1> {
  static constexpr int kOffset = Isa::kUnsignedWeights ? 128 : 0;
  Bits packs;

  MEGAMOE_INLINE explicit Decoder(Bits packs) : packs(packs) {}
  MEGAMOE_INLINE Bits operator[](int) const { return packs ^ kOffset * 0x01010101u; }
};

template <class Isa, FourBit Codes>
struct Decoder<Isa, Codes, int8_t> : DecoderBase<2> {
  static constexpr int kOffset = Isa::kUnsignedWeights ? -std::ranges::min(Codes::kIntegers) : 0;
  static constexpr float kUnit = Codes::kUnit;
  static constexpr bool kStrided = true;
  static constexpr auto kTable = tabulate<int8_t, kVectorBytes>(
      [](int code) { return Codes::kIntegers[code % 16] + kOffset; });
  Bits packs;

  MEGAMOE_INLINE explicit Decoder(Bits packs) : packs(packs) {}

  MEGAMOE_INLINE Bits operator[](int step) const {
    const Bits codes = packs >> 4 * step & 0x0F0F0F0F;
    if constexpr (std::is_same_v<Codes, Int4Codes> && kOffset == 8) return codes ^ 0x08080808;
    return Bits(Isa::look_up_bytes(load<Bytes>(&kTable), Bytes(codes)));
  }
};

}  // namespace
}  // namespace megamoe::cpu
