// AVX-512 with BF16 and VBMI, where one instruction multiplies two depths of bf16.
#define MEGAMOE_VECTOR_BYTES 64

#include <immintrin.h>

#include "cpu/vector/products.h"
#include "cpu/work.h"

namespace megamoe::cpu {
namespace {

struct Avx512Bf16 {
  using Operand = Bf16;
  using Sums = Floats;
  static constexpr int kRegisters = 32, kDecodingRows = 6;

  static MEGAMOE_INLINE Floats multiply_add(Floats sums, Bits weights, Bits inputs) {
    return _mm512_dpbf16_ps(sums, __m512bh(weights), __m512bh(inputs));
  }

  static MEGAMOE_INLINE Words look_up_words(Words table, Words indices) {
    return Words(_mm512_permutexvar_epi16(__m512i(indices), __m512i(table)));
  }

  static MEGAMOE_INLINE Bytes look_up_128_bytes(const uint8_t* table, Bytes indices) {
    return Bytes(_mm512_permutex2var_epi8(load<__m512i>(table), __m512i(indices),
                                          load<__m512i>(table + kVectorBytes)));
  }
};

const Product* product_for(Dtype weights, Dtype rows) {
  const Product* own = bf16_product<Avx512Bf16>(weights, rows);
  return own ? own : kAvx512Vnni.product_for(weights, rows);
}

}  // namespace

constinit const InstructionSet kAvx512Bf16 = {"avx512_bf16", product_for, &kAvx512Steps};

}  // namespace megamoe::cpu
