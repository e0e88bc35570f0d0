// AVX2 with FMA and F16C: 16 registers of 8 floats.
#define MEGAMOE_VECTOR_BYTES 32

#include <immintrin.h>

#include "cpu/vector/products.h"
#include "cpu/vector/steps.h"

namespace megamoe::cpu {
namespace {

struct Avx2 {
  static constexpr int kRegisters = 16, kDecodingRows = 4;

  static MEGAMOE_INLINE Floats widen(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }

  static MEGAMOE_INLINE Bytes look_up_bytes(Bytes table, Bytes indices) {
    return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
  }
};

struct Avx2Floats : Avx2 {
  using Operand = float;
  using Sums = Floats;

  static MEGAMOE_INLINE Floats multiply_add(Floats sums, Bits weights, Bits inputs) {
    return _mm256_fmadd_ps(Floats(weights), Floats(inputs), sums);
  }
};

// Two products must fit in 16 bits, so no weight may exceed 128.
struct Avx2SmallBytes : Avx2 {
  using Operand = int8_t;
  using Sums = Ints;
  static constexpr bool kUnsignedWeights = true;

  static MEGAMOE_INLINE Ints multiply_add(Ints sums, Bits weights, Bits inputs) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs));
    return sums + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }
};

// An int8 weight gives its sign to the input, which is never -128.
struct Avx2Bytes : Avx2SmallBytes {
  static constexpr bool kUnsignedWeights = false;

  static MEGAMOE_INLINE Ints multiply_add(Ints sums, Bits weights, Bits inputs) {
    return Avx2SmallBytes::multiply_add(sums, Bits(_mm256_abs_epi8(__m256i(weights))),
                                        Bits(_mm256_sign_epi8(__m256i(inputs), __m256i(weights))));
  }
};

const Product* product_for(Dtype weights, Dtype rows) {
  const Product* in_bytes = int8_product<Avx2Bytes, Avx2SmallBytes>(weights, rows);
  return in_bytes ? in_bytes : f32_product<Avx2Floats>(weights, rows);
}

}  // namespace

constinit const Steps kAvx2Steps = kSteps<Avx2Floats>;
constinit const InstructionSet kAvx2 = {"avx2", product_for, &kAvx2Steps};

}  // namespace megamoe::cpu
