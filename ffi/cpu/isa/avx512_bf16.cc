// AVX-512 with BF16 and VBMI, where one instruction multiplies two depths of bf16.
#define MEGAMOE_VECTOR_BYTES 64

#include <immintrin.h>

#include "cpu/isa/bf16_look_ups.h"
#include "cpu/vector/products.h"
#include "cpu/work.h"

namespace megamoe::cpu {
namespace {

struct Avx512Bf16 : Bf16LookUps {
  using Sums = Floats;
  static constexpr int kRegisters = 32, kDecodingRows = 6;

  static MEGAMOE_INLINE Floats multiply_add(Floats sums, Bits weights, Bits inputs) {
    return _mm512_dpbf16_ps(sums, __m512bh(weights), __m512bh(inputs));
  }
};

const Product* product_for(Dtype weights, Dtype rows) {
  const Product* own = bf16_product<Avx512Bf16>(weights, rows);
  return own ? own : kAvx512Vnni.product_for(weights, rows);
}

}  // namespace

constinit const InstructionSet kAvx512Bf16 = {"avx512_bf16", product_for, &kAvx512Steps};

}  // namespace megamoe::cpu
