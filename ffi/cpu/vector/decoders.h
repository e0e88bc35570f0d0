// The types of codes, and their decoders into f32. Those serve all weights, scales and zero points.
//
// A decoder is made from one vector of packs. Its `operator[](step)` gives a vector of operands,
// with the same column in each lane: what one multiply-add takes. No decoder rounds, and none
// passes through an f32 subnormal, which XLA's threads would flush to zero.
#pragma once

#include <array>

#include "cpu/vector/conversions.h"

namespace megamoe::cpu {
namespace {

// What weights may be. Each has a decoder into f32, and may have others in to_bf16.h and
// to_int8.h.
using CodeDtypes = Dtypes<Dtype::kF32, Dtype::kBf16, Dtype::kF16, Dtype::kE4m3, Dtype::kE5m2,
                          Dtype::kS8, Dtype::kS4, Dtype::kE2m1>;

// A 4-bit type has all its decoders once it has this table. A code is worth its integer times
// `kUnit`.
template <Dtype kCodes>
struct Table;

template <>
struct Table<Dtype::kS4> {
  static constexpr int kIntegers[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
  static constexpr float kUnit = 1;
};

template <>
struct Table<Dtype::kE2m1> {
  static constexpr int kIntegers[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  static constexpr float kUnit = 0.5;
};

template <class T, int kSize, class Entry>
constexpr std::array<T, kSize> tabulate(Entry entry) {
  std::array<T, kSize> table;
  for (int index = 0; index < kSize; ++index) table[index] = entry(index);
  return table;
}

template <int kStepsInPack>
struct DecoderBase {
  static constexpr int kSteps = kStepsInPack;
  // A code is worth (operand - kOffset) * kUnit.
  static constexpr int kOffset = 0;
  static constexpr float kUnit = 1;
  // Whether a step takes every `kSteps`-th code of a pack, and not consecutive ones.
  static constexpr bool kStrided = false;
  // As in `Product`. It saves a shuffle where codes are widened through 16 bits.
  static constexpr bool kSplitPacks = false;

  Bits packs;

  MEGAMOE_INLINE DecoderBase(Bits packs) : packs(packs) {}
};

// For codes that are operands already.
struct Unchanged : DecoderBase<1> {
  MEGAMOE_INLINE Bits operator[](int) const { return packs; }
};

constexpr uint64_t evens_then_odds(int index) { return index % kPieces * 2 + index / kPieces; }

// From split packs: the first halves of all packs, and then their second halves.
MEGAMOE_INLINE Words halves_in_order(Bits packs) {
  return Words(shuffle<uint64_t, evens_then_odds>(Bytes(packs)));
}

MEGAMOE_INLINE Halves half_of(Words words, int half) {
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) MEGAMOE_INLINE_LAMBDA {
    return half == 0 ? Halves{words[kIndex]...} : Halves{words[kLanes + kIndex]...};
  }(std::make_integer_sequence<int, kLanes>());
}

MEGAMOE_INLINE Bits signed_byte_as_f32(Bits packs, int byte_idx) {
  return Bits(to_floats(Ints(packs << (24 - 8 * byte_idx)) >> 24));
}

template <Dtype kCodes>
struct ToF32;

template <>
struct ToF32<Dtype::kF32> : Unchanged {};

template <>
struct ToF32<Dtype::kBf16> : DecoderBase<2> {
  MEGAMOE_INLINE Bits operator[](int step) const { return step ? packs & 0xFFFF0000 : packs << 16; }
};

template <>
struct ToF32<Dtype::kF16> : DecoderBase<2> {
  static constexpr bool kSplitPacks = true;
  Words codes = halves_in_order(packs);

  MEGAMOE_INLINE Bits operator[](int step) const { return Bits(widen(half_of(codes, step))); }
};

// Both are widened through f16, of which an e5m2 code is the top byte.
template <Dtype kCodes>
  requires(kCodes == Dtype::kE4m3 || kCodes == Dtype::kE5m2)
struct ToF32<kCodes> : DecoderBase<4> {
  static constexpr float kUnit = kCodes == Dtype::kE4m3 ? kE4m3Unit : 1;
  static constexpr bool kSplitPacks = true;
  Halves halves[4];

  MEGAMOE_INLINE explicit ToF32(Bits packs) : DecoderBase(packs) {
    const Words codes = halves_in_order(packs);
    store(halves, top_byte_as_f16(codes << 8));
    store(halves + 2, top_byte_as_f16(codes & 0xFF00));
    // AVX2 has too few registers to keep them, and widens from memory without a shuffle.
    if constexpr (kVectorBytes == 32) asm("" : "+m"(halves));
  }

  MEGAMOE_INLINE Bits operator[](int step) const {
    return Bits(widen(halves[step % 2 * 2 + step / 2]));
  }

  static MEGAMOE_INLINE Words top_byte_as_f16(Words codes) {
    return kCodes == Dtype::kE4m3 ? e4m3_as_f16(codes) : codes;
  }
};

template <>
struct ToF32<Dtype::kE8m0> : DecoderBase<4> {
  MEGAMOE_INLINE Bits operator[](int step) const {
    return Bits(from_e8m0(packs >> 8 * step & 0xFF));
  }
};

template <>
struct ToF32<Dtype::kS8> : DecoderBase<4> {
  MEGAMOE_INLINE Bits operator[](int step) const { return signed_byte_as_f32(packs, step); }
};

template <Dtype kCodes>
  requires(bits_of(kCodes) == 4)
struct ToF32<kCodes> : DecoderBase<8> {
  static constexpr float kUnit = Table<kCodes>::kUnit;
  static constexpr auto kFloat = [](int code) -> float {
    return Table<kCodes>::kIntegers[code % 16];
  };

#if MEGAMOE_VECTOR_BYTES == 64
  MEGAMOE_INLINE Bits operator[](int step) const {
    static constexpr auto kFloats = tabulate<float, kLanes>(kFloat);
    return Bits(look_up_floats(load<Floats>(&kFloats), packs >> 4 * step));
  }
#else
  static constexpr bool kSplitPacks = true;

  // Only the top two bytes of these floats are not zero, and each is looked up apart.
  MEGAMOE_INLINE Bits operator[](int step) const {
    const Bytes codes = Bytes(packs >> step % 2 * 4) & 0xF;
    const Bytes low = look_up_byte<2>(codes), high = look_up_byte<3>(codes);
    const Bits pairs = Bits(step < 4 ? zip<uint8_t, 0>(low, high) : zip<uint8_t, 1>(low, high));
    return step % 4 < 2 ? pairs << 16 : pairs & 0xFFFF0000;
  }

  template <int kByte>
  static MEGAMOE_INLINE Bytes look_up_byte(Bytes codes) {
    static constexpr auto kBytes = tabulate<uint8_t, kVectorBytes>(
        [](int code) { return std::bit_cast<uint32_t>(kFloat(code)) >> 8 * kByte; });
    return look_up_bytes(load<Bytes>(&kBytes), codes);
  }
#endif
};

// An `Isa`, as multiply.h describes it.
struct InF32 {
  using Operand = float;
  using Sums = Floats;
  using RowDtypes = Dtypes<Dtype::kF32, Dtype::kBf16, Dtype::kF16, Dtype::kE4m3, Dtype::kS8>;
  template <Dtype kCodes>
  using Decoder = ToF32<kCodes>;

  static MEGAMOE_INLINE Floats multiply_add(Floats sums, Bits weights, Bits inputs) {
    return fused(Floats(weights), Floats(inputs), sums);
  }
};

}  // namespace
}  // namespace megamoe::cpu
