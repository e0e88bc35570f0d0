// What AVX-512 with VBMI lends to the decoders in to_bf16.h.
#pragma once

#include <immintrin.h>

#include "cpu/vector/to_bf16.h"

namespace megamoe::cpu {
namespace {

struct Bf16LookUps {
  using Operand = Bf16;

  static MEGAMOE_INLINE Words look_up_words(Words table, Words indices) {
    return Words(_mm512_permutexvar_epi16(__m512i(indices), __m512i(table)));
  }

  static MEGAMOE_INLINE Bytes look_up_128_bytes(const uint8_t* table, Bytes indices) {
    return Bytes(_mm512_permutex2var_epi8(load<__m512i>(table), __m512i(indices),
                                          load<__m512i>(table + kVectorBytes)));
  }
};

}  // namespace
}  // namespace megamoe::cpu
