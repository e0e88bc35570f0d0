// AVX-512 with VNNI, where one instruction multiplies four depths of bytes.
#define MEGAMOE_VECTOR_BYTES 64

#include <immintrin.h>

#include "cpu/vector/products.h"
#include "cpu/work.h"

namespace megamoe::cpu {
namespace {

struct Avx512Vnni {
  using Operand = int8_t;
  using Sums = Ints;
  static constexpr int kRegisters = 32, kDecodingRows = 6;
  static constexpr bool kUnsignedWeights = true;

  static MEGAMOE_INLINE Ints multiply_add(Ints sums, Bits weights, Bits inputs) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
  }

  static MEGAMOE_INLINE Bytes look_up_bytes(Bytes table, Bytes indices) {
    return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
  }
};

const Product* product_for(Dtype weights, Dtype rows) {
  const Product* own = int8_product<Avx512Vnni>(weights, rows);
  return own ? own : kAvx512.product_for(weights, rows);
}

}  // namespace

constinit const InstructionSet kAvx512Vnni = {"avx512_vnni", product_for, &kAvx512Steps};

}  // namespace megamoe::cpu
