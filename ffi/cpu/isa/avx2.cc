// AVX2 with FMA and F16C: 16 registers of 8 floats.
#define MEGAMOE_VECTOR_BYTES 32

#include "cpu/vector/products.h"
#include "cpu/vector/routines.h"
#include "cpu/vector/to_int8.h"

namespace megamoe::cpu {
namespace {

using Shorts = Vector<int16_t>;

// Sums of two neighbouring products, of weights up to 128.
MEGAMOE_INLINE Shorts multiply_pairs(Bits weights, Bits inputs) {
  return Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)));
}

MEGAMOE_INLINE Ints add_pairs(Shorts x) {
  return Ints(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1)));
}

struct ShortSums {
  Ints before;
  Shorts part;

  MEGAMOE_INLINE void operator+=(int32_t start) { before += start; }
};

MEGAMOE_INLINE Ints to_ints(ShortSums sums) { return sums.before + add_pairs(sums.part); }
MEGAMOE_INLINE Floats to_floats(ShortSums sums) { return to_floats(to_ints(sums)); }

// Products of 4-bit codes are added in 16 bits for as long as they fit, which halves the work of
// the multipliers.
template <Dtype kCodes>
struct Nibbles : InBytes<true> {
  using Sums = ShortSums;
  static constexpr int kLargestPair = 2 * 127 * std::ranges::max(ToBytes<kCodes, true>::kTable);
  static constexpr int kPartDepth = 4 * std::bit_floor(unsigned{INT16_MAX / kLargestPair});

  static MEGAMOE_INLINE Sums multiply_add(Sums sums, Bits weights, Bits inputs) {
    sums.part += multiply_pairs(weights, inputs);
    // Or the compiler would regroup the additions, and spill the products.
    asm("" : "+x"(sums.part));
    return sums;
  }

  static MEGAMOE_INLINE Sums end_part(Sums sums) { return {to_ints(sums), Shorts{}}; }
};

// An int8 weight gives its sign to the input, which is never -128.
struct SignedBytes : InBytes<false> {
  static MEGAMOE_INLINE Ints multiply_add(Ints sums, Bits weights, Bits inputs) {
    sums += add_pairs(multiply_pairs(Bits(_mm256_abs_epi8(__m256i(weights))),
                                     Bits(_mm256_sign_epi8(__m256i(inputs), __m256i(weights)))));
    asm("" : "+x"(sums));
    return sums;
  }
};

const Product* own_product(Dtype weights, Dtype rows) {
  if (rows == Dtype::kS8) {
    if (weights == Dtype::kS4) return &kProduct<Nibbles<Dtype::kS4>, Dtype::kS4>;
    if (weights == Dtype::kE2m1) return &kProduct<Nibbles<Dtype::kE2m1>, Dtype::kE2m1>;
    if (weights == Dtype::kS8) return &kProduct<SignedBytes, Dtype::kS8>;
  }
  return product_in<InF32>(weights, rows);
}

}  // namespace

constinit const InstructionSet kAvx2 = {"avx2", own_product, &kRoutines};

}  // namespace megamoe::cpu
