// What each kind of vector has instructions for, and the compilers' vector types cannot say.
//
//   kRegisters      how many vectors it has
//   kDecodingRows   how many rows to multiply while decoding
//   fused           a * b + c, with one rounding
//   extend          16-bit integers to 32 bits, with zeros
//   widen           from f16, whose subnormals it keeps whatever the flush mode
//   look_up_bytes   in a table of 16 entries in each piece
//
// The other look-ups ignore the bits of an index that the table has no use for.
#pragma once

#if MEGAMOE_VECTOR_BYTES > 16
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/vector/vector.h"

namespace megamoe::cpu {
namespace {

#if MEGAMOE_VECTOR_BYTES == 64  // AVX-512

constexpr int kRegisters = 32, kDecodingRows = 6;

MEGAMOE_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
// The forms without a mask draw a false warning from GCC 12.
MEGAMOE_INLINE Bits extend(Halves x) { return Bits(_mm512_maskz_cvtepu16_epi32(-1, __m256i(x))); }
MEGAMOE_INLINE Floats widen(Halves halves) { return _mm512_maskz_cvtph_ps(-1, __m256i(halves)); }

MEGAMOE_INLINE Bytes look_up_bytes(Bytes table, Bytes indices) {
  return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

MEGAMOE_INLINE Words look_up_words(Words table, Words indices) {
  return Words(_mm512_permutexvar_epi16(__m512i(indices), __m512i(table)));
}

MEGAMOE_INLINE Floats look_up_floats(Floats table, Bits indices) {
  return _mm512_maskz_permutexvar_ps(-1, __m512i(indices), table);
}

#ifdef __AVX512VBMI__
MEGAMOE_INLINE Bytes look_up_128_bytes(const uint8_t* table, Bytes indices) {
  return Bytes(_mm512_permutex2var_epi8(load<__m512i>(table), __m512i(indices),
                                        load<__m512i>(table + kVectorBytes)));
}
#endif

#elif MEGAMOE_VECTOR_BYTES == 32  // AVX2

constexpr int kRegisters = 16, kDecodingRows = 4;

MEGAMOE_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
MEGAMOE_INLINE Bits extend(Halves x) { return Bits(_mm256_cvtepu16_epi32(__m128i(x))); }
MEGAMOE_INLINE Floats widen(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }

MEGAMOE_INLINE Bytes look_up_bytes(Bytes table, Bytes indices) {
  return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

#elif defined(__aarch64__)  // NEON

constexpr int kRegisters = 32, kDecodingRows = 6;

MEGAMOE_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
MEGAMOE_INLINE Bits extend(Halves x) { return __builtin_convertvector(x, Bits); }
MEGAMOE_INLINE Floats widen(Halves halves) { return vcvt_f32_f16(float16x4_t(halves)); }

MEGAMOE_INLINE Bytes look_up_bytes(Bytes table, Bytes indices) {
  return Bytes(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}

#else  // Any processor

constexpr int kRegisters = 16, kDecodingRows = 1;

// Unless a factor needs f32, a product is exact, and so this too has one rounding.
MEGAMOE_INLINE Floats fused(Floats a, Floats b, Floats c) { return c + a * b; }

MEGAMOE_INLINE Bits extend(Halves x) { return __builtin_convertvector(x, Bits); }

// A normal number is moved into place and given f32's bias. A subnormal one counts units of 2^-24.
MEGAMOE_INLINE Floats widen(Halves halves) {
  const Bits codes = extend(halves);
  const Ints size = Ints(codes & 0x7FFF), normal = (size << 13) + ((127 - 15) << 23);
  const Ints finite = size < 0x400 ? Ints(to_floats(size) * 0x1p-24f) : normal;
  return Floats(Bits(size >= 0x7C00 ? finite | 0x7F800000 : finite) | codes >> 15 << 31);
}

MEGAMOE_INLINE Bytes look_up_bytes(Bytes table, Bytes indices) {
  Bytes found = {};
  MEGAMOE_UNROLL for (uint8_t i = 0; i < 16; ++i) found |= Bytes(indices == i) & table[i];
  return found;
}

#endif

}  // namespace
}  // namespace megamoe::cpu
