// AVX-512 with BF16 and VBMI, where one instruction multiplies two depths of bf16.
#define MEGAMOE_VECTOR_BYTES 64

#include "cpu/vector/outer.h"
#include "cpu/vector/products.h"
#include "cpu/vector/to_bf16.h"

namespace megamoe::cpu {
namespace {

struct Avx512Bf16 : InBf16 {
  // On Zen 5, weights that a pass requests in a rush are often not there when they are wanted.
  static constexpr bool kPacesRequests = true;

  static MEGAMOE_INLINE Sums multiply_add(Sums sums, Bits weights, Bits inputs) {
    return _mm512_dpbf16_ps(sums, __m512bh(weights), __m512bh(inputs));
  }
};

}  // namespace

constinit const InstructionSet kAvx512Bf16 = {
    .name = "avx512_bf16",
    .own_product = product_in<Avx512Bf16>,
    .base = &kAvx512Vnni,
    .multiply_bf16_outer = OuterProduct<Avx512Bf16, Dtype::kBf16>::run};

}  // namespace megamoe::cpu
