// Conversions between f32 and the narrow dtypes. None passes through an f32 subnormal, because
// XLA's threads flush those to zero.
#pragma once

#include "common/dtype.h"
#include "cpu/vector/instructions.h"

namespace megamoe::cpu {
namespace {

// Ends a choice among a closed set. The readers of a call have let nothing else through.
template <class Value>
[[noreturn, gnu::cold]] MEGAMOE_OUTLINE void no_case_for(const char* what, Value value) {
  throw std::logic_error(concat("the CPU kernel has no case for ", what, " ", value));
}

[[noreturn]] inline void no_case_for(Dtype dtype) { no_case_for("dtype", name_of(dtype)); }

template <Dtype kFirst, Dtype... kOthers>
struct Dtypes {
  static constexpr bool has(Dtype dtype) {
    return ((dtype == kFirst) || ... || (dtype == kOthers));
  }

  // Calls `body` with `dtype` as its template argument.
  template <class Body>
  static MEGAMOE_INLINE auto choose(Dtype dtype, Body body) {
    if (dtype == kFirst) return body.template operator()<kFirst>();
    if constexpr (sizeof...(kOthers) > 0) return Dtypes<kOthers...>::choose(dtype, body);
    no_case_for(dtype);
  }
};

using FloatDtypes = Dtypes<Dtype::kBf16, Dtype::kF16, Dtype::kF32>;

constexpr uint32_t kSignBit = 0x80000000, kExponentBits = 0x7F800000, kQuietNan = 0x7FC00000;

template <int kExponentWidth, int kFractionWidth>
struct NarrowFloat {
  static constexpr int kBias = (1 << (kExponentWidth - 1)) - 1;
  static constexpr int kDroppedBits = 23 - kFractionWidth;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  static constexpr float kLeastNormal = 1.0f / (1 << (kBias - 1));
  static constexpr float kLeastSubnormal = kLeastNormal / (1 << kFractionWidth);

  // To nearest, ties to even: adding a large number pushes out the bits that the dtype lacks.
  // `x` must be NaN or far below f32's largest value.
  static MEGAMOE_INLINE Floats round(Floats x) {
    const Floats binade = at_least(Floats(Bits(x) & kExponentBits), kLeastNormal);
    const Floats large = binade * (1.5f * (1 << kDroppedBits));
    return (x + large) - large;
  }
};

using E4m3 = NarrowFloat<4, 3>;
using F16 = NarrowFloat<5, 10>;

MEGAMOE_INLINE Floats from_f16(Bits codes) { return widen(__builtin_convertvector(codes, Halves)); }

// An e4m3 code in the top byte becomes the f16 of its value over this, subnormals included.
constexpr float kE4m3Unit = 256;

MEGAMOE_INLINE Words e4m3_as_f16(Words codes) {
  // The shift copies the sign into the top exponent bit, which should be set for NaN alone.
  // Adding one to the code carries into that bit for NaN alone.
  const Words shifted = Words(Vector<int16_t>(codes) >> 1);
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

MEGAMOE_INLINE Floats from_e4m3(Bits codes) {
  return from_f16(Bits(e4m3_as_f16(Words(codes << 8)))) * kE4m3Unit;
}

MEGAMOE_INLINE Floats round_to_e4m3(Floats x) { return E4m3::round(clip(x, 448.0f)); }

MEGAMOE_INLINE Bits to_f16(Floats x) {
  // 65536 is where the next binade would start, so it encodes as infinity.
  const Floats size = F16::round(at_most(Floats(Bits(x) & ~kSignBit), 65536.0f));
  const Bits normal = (Bits(size) - F16::kRebias) >> F16::kDroppedBits;
  const Bits subnormal = Bits(size / F16::kLeastSubnormal + 0x1p23f) & 0x3FF;
  const Bits finite = size < F16::kLeastNormal ? subnormal : normal;
  return (x == x ? finite : Bits{} + 0x7E00) | Bits(x) >> 31 << 15;
}

MEGAMOE_INLINE Floats from_bf16(Bits codes) { return Floats(codes << 16); }

MEGAMOE_INLINE Bits rounded_in_top_half(Floats x) {
  const Bits bits = Bits(x);
  return x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | kQuietNan;
}

MEGAMOE_INLINE Bits to_bf16(Floats x) { return rounded_in_top_half(x) >> 16; }

MEGAMOE_INLINE Floats rounded(Floats x, Dtype dtype) {
  if (dtype == Dtype::kBf16) return Floats(rounded_in_top_half(x) & 0xFFFF0000);
  return dtype == Dtype::kF16 ? from_f16(to_f16(x)) : x;
}

// All of `first`, and then all of `second`.
MEGAMOE_INLINE Bytes to_bf16(Floats first, Floats second) {
#ifdef __AVX512BF16__
  return Bytes(_mm512_cvtne2ps_pbh(second, first));
#else
  return shuffle<uint16_t, every_other<uint16_t, 1>>(Bytes(rounded_in_top_half(first)),
                                                     Bytes(rounded_in_top_half(second)));
#endif
}

// Code 0, which is 2^-127, becomes zero.
MEGAMOE_INLINE Floats from_e8m0(Bits codes) {
  return Floats(codes == 0xFF ? Bits{} + kQuietNan : codes << 23);
}

// NaN, which no integer can hold, becomes zero.
MEGAMOE_INLINE Floats round_to_int8(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it pushes out the fraction.
  return x == x ? (clip(x, 127.0f) + kRounder) - kRounder : Floats{};
}

// From the low bits of each lane, whose other bits are zero.
MEGAMOE_INLINE Floats from_codes(Bits codes, Dtype dtype) {
  if (dtype == Dtype::kBf16) return from_bf16(codes);
  if (dtype == Dtype::kF32) return Floats(codes);
  if (dtype == Dtype::kE8m0) return from_e8m0(codes);
  if (dtype == Dtype::kS8) return to_floats(Ints(codes << 24) >> 24);
  if (dtype == Dtype::kS4) return to_floats(Ints(codes << 28) >> 28);
  if (dtype == Dtype::kF16) return from_f16(codes);
  if (dtype == Dtype::kE4m3) return from_e4m3(codes);
  no_case_for(dtype);
}

// Loads one narrow integer into each lane.
template <class T>
MEGAMOE_INLINE Bits load_widened(const void* array, int64_t index) {
  const T* source = static_cast<const T*>(array) + index;
  // GCC 12 would take bytes to 32 bits one at a time.
  return extend(__builtin_convertvector((load<Vector<T, kLanes>>(source)), Halves));
}

MEGAMOE_INLINE Floats load_as_floats(const void* array, Dtype dtype, int64_t index) {
  const int bits = bits_of(dtype);
  if (bits == 32) return from_codes(load<Bits>(static_cast<const uint32_t*>(array) + index), dtype);
  if (bits == 16) return from_codes(load_widened<uint16_t>(array, index), dtype);
  if (bits == 8) return from_codes(load_widened<uint8_t>(array, index), dtype);
  no_case_for(dtype);
}

MEGAMOE_INLINE void store_rounded(void* array, Dtype dtype, int64_t index, Floats x) {
  if (dtype == Dtype::kF32) return store(static_cast<float*>(array) + index, x);
  uint16_t* halves = static_cast<uint16_t*>(array) + index;
  if (dtype == Dtype::kBf16) return store_low_halves(halves, to_bf16(x));
  if (dtype == Dtype::kF16) return store_low_halves(halves, to_f16(x));
  no_case_for(dtype);
}

// Reads `count` elements, and fills the last vector of `values` with zeros.
inline void load_floats(const void* array, Dtype dtype, int64_t first, int count, float* values) {
  const int size = bytes_of(dtype), whole = count / kLanes * kLanes;
  const auto load_whole = [&](Dtype dtype) MEGAMOE_INLINE_LAMBDA {
    for (int i = 0; i < whole; i += kLanes)
      store(values + i, load_as_floats(array, dtype, first + i));
  };
  // The commonest get loops with no choice inside.
  dtype == Dtype::kBf16  ? load_whole(Dtype::kBf16)
  : dtype == Dtype::kF32 ? load_whole(Dtype::kF32)
                         : load_whole(dtype);
  if (whole == count) return;
  uint8_t rest[kVectorBytes] = {};
  std::memcpy(rest, static_cast<const uint8_t*>(array) + (first + whole) * size,
              (count - whole) * size);
  store(values + whole, load_as_floats(rest, dtype, 0));
}

// Writes `count` elements. `values` has whole vectors.
inline void store_floats(void* array, Dtype dtype, int64_t first, int count, const float* values) {
  const int size = bytes_of(dtype), whole = count / kLanes * kLanes;
  int i = 0;
  for (; dtype == Dtype::kBf16 && i + kLanes < whole; i += 2 * kLanes) {
    store(static_cast<uint16_t*>(array) + first + i,
          to_bf16(load<Floats>(values + i), load<Floats>(values + i + kLanes)));
  }
  for (; i < whole; i += kLanes) store_rounded(array, dtype, first + i, load<Floats>(values + i));
  if (whole == count) return;
  uint8_t rest[kVectorBytes];
  store_rounded(rest, dtype, 0, load<Floats>(values + whole));
  std::memcpy(static_cast<uint8_t*>(array) + (first + whole) * size, rest, (count - whole) * size);
}

}  // namespace
}  // namespace megamoe::cpu
