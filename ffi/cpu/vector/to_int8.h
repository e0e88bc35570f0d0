// Decoders into fours of bytes, for int8 rows.
//
// With `kUnsigned`, the multiply-add needs weights that are not negative, so each type's least
// value is taken off.
#pragma once

#include <algorithm>

#include "cpu/vector/decoders.h"

namespace megamoe::cpu {
namespace {

template <Dtype kCodes, bool kUnsigned>
struct ToBytes;

template <bool kUnsigned>
struct ToBytes<Dtype::kS8, kUnsigned> : DecoderBase<1> {
  static constexpr int kOffset = kUnsigned ? 128 : 0;

  MEGAMOE_INLINE Bits operator[](int) const { return packs ^ kOffset * 0x01010101u; }
};

template <Dtype kCodes, bool kUnsigned>
  requires(bits_of(kCodes) == 4)
struct ToBytes<kCodes, kUnsigned> : DecoderBase<2> {
  static constexpr int kOffset = kUnsigned ? -std::ranges::min(Table<kCodes>::kIntegers) : 0;
  static constexpr float kUnit = Table<kCodes>::kUnit;
  static constexpr bool kStrided = true;
  static constexpr auto kTable = tabulate<int8_t, kVectorBytes>(
      [](int code) { return Table<kCodes>::kIntegers[code % 16] + kOffset; });

  MEGAMOE_INLINE Bits operator[](int step) const {
    constexpr bool kNeedsNoTable = kCodes == Dtype::kS4 && kUnsigned;
    const Bits codes = (packs ^ kNeedsNoTable * 0x88888888) >> 4 * step & 0x0F0F0F0F;
    return kNeedsNoTable ? codes : Bits(look_up_bytes(load<Bytes>(&kTable), Bytes(codes)));
  }
};

// All of an `Isa` but its multiply-add.
template <bool kUnsigned>
struct InBytes {
  using Operand = int8_t;
  using Sums = Ints;
  using RowDtypes = Dtypes<Dtype::kS8>;
  template <Dtype kCodes>
  using Decoder = ToBytes<kCodes, kUnsigned>;
  static constexpr bool kUnsignedWeights = kUnsigned;
};

}  // namespace
}  // namespace megamoe::cpu
