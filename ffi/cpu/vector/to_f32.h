// Decoders into f32, which serve every format.
//
// `Isa` lends `widen(halves)` from f16, and one of `look_up_floats` and `look_up_bytes`, which
// index a table of 16 entries.
#pragma once

#include "cpu/vector/decoder.h"

namespace megamoe::cpu {
namespace {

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

template <class Isa>
struct Decoder<Isa, F32Codes, float> : Unchanged {
  using Unchanged::Unchanged;
};

template <class Isa>
struct Decoder<Isa, Bf16Codes, float> : DecoderBase<2> {
  Bits packs;

  MEGAMOE_INLINE explicit Decoder(Bits packs) : packs(packs) {}
  MEGAMOE_INLINE Bits operator[](int step) const { return step ? packs & 0xFFFF0000 : packs << 16; }
};

template <class Isa>
struct Decoder<Isa, F16Codes, float> : DecoderBase<2> {
  static constexpr bool kSplitPacks = true;
  Words codes;

  MEGAMOE_INLINE explicit Decoder(Bits packs) : codes(halves_in_order(packs)) {}
  MEGAMOE_INLINE Bits operator[](int step) const { return Bits(Isa::widen(half_of(codes, step))); }
};

// An e4m3 code moved into the top of an f16 is its value over 256, subnormals included, and the
// hardware widens f16 subnormals whatever the flush mode.
template <class Isa>
struct Decoder<Isa, E4m3Codes, float> : DecoderBase<4> {
  static constexpr float kUnit = 256;
  static constexpr bool kSplitPacks = true;
  Halves halves[4];

  MEGAMOE_INLINE explicit Decoder(Bits packs) {
    const Words codes = halves_in_order(packs);
    store(halves, top_byte_as_f16(codes << 8));
    store(halves + 2, top_byte_as_f16(codes & 0xFF00));
    // AVX2 has too few registers to keep them, and widens from memory without a shuffle.
    if constexpr (kVectorBytes == 32) asm("" : "+m"(halves));
  }

  MEGAMOE_INLINE Bits operator[](int step) const {
    return Bits(Isa::widen(halves[step % 2 * 2 + step / 2]));
  }

  static MEGAMOE_INLINE Words top_byte_as_f16(Words codes) {
    // The shift copies the sign into the top exponent bit, which should be set for NaN alone.
    // Adding one to the code carries into that bit for NaN alone.
    const Words shifted = Words(Vector<int16_t>(codes) >> 1);
    return shifted ^ ((shifted + 0x80) & 0x4000);
  }
};

template <class Isa>
struct Decoder<Isa, Int8Codes, float> : DecoderBase<4> {
  Bits packs;

  MEGAMOE_INLINE explicit Decoder(Bits packs) : packs(packs) {}
  MEGAMOE_INLINE Bits operator[](int step) const { return signed_byte_as_f32(packs, step); }
};

template <class Isa, FourBit Codes>
struct Decoder<Isa, Codes, float> : DecoderBase<8> {
  static constexpr float kUnit = Codes::kUnit;
  static constexpr auto kInteger = [](int code) { return Codes::kIntegers[code % 16]; };
  static constexpr auto kFloats = tabulate<float, 16>(kInteger);
  static constexpr auto kBytes = tabulate<int8_t, kVectorBytes>(kInteger);
  Bits packs;

  MEGAMOE_INLINE explicit Decoder(Bits packs) : packs(packs) {}

  MEGAMOE_INLINE Bits operator[](int step) const {
    if constexpr (requires { Isa::look_up_floats; }) {
      return Bits(Isa::look_up_floats(load<Floats>(&kFloats), packs >> 4 * step));
    } else {
      const Bytes codes = Bytes(packs >> step % 2 * 4) & 0xF;
      return signed_byte_as_f32(Bits(Isa::look_up_bytes(load<Bytes>(&kBytes), codes)), step / 2);
    }
  }
};

}  // namespace
}  // namespace megamoe::cpu
