// AVX-512 F and BW: 32 registers of 16 floats.
#define MEGAMOE_VECTOR_BYTES 64

#include <immintrin.h>

#include "cpu/vector/products.h"
#include "cpu/vector/steps.h"

namespace megamoe::cpu {
namespace {

// The forms without a mask draw a false warning from GCC 12.
struct Avx512 {
  using Operand = float;
  using Sums = Floats;
  static constexpr int kRegisters = 32, kDecodingRows = 6;

  static MEGAMOE_INLINE Floats multiply_add(Floats sums, Bits weights, Bits inputs) {
    return _mm512_fmadd_ps(Floats(weights), Floats(inputs), sums);
  }

  static MEGAMOE_INLINE Floats widen(Halves halves) {
    return _mm512_maskz_cvtph_ps(-1, __m256i(halves));
  }

  static MEGAMOE_INLINE Floats look_up_floats(Floats table, Bits indices) {
    return _mm512_maskz_permutexvar_ps(-1, __m512i(indices), table);
  }
};

}  // namespace

constinit const Steps kAvx512Steps = kSteps<Avx512>;
constinit const InstructionSet kAvx512 = {"avx512", f32_product<Avx512>, &kAvx512Steps};

}  // namespace megamoe::cpu
