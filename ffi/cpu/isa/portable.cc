// Vectors of 4 floats, which every processor has. On 64-bit Arm they are NEON's 32 registers.
#define MEGAMOE_VECTOR_BYTES 16

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "cpu/vector/products.h"
#include "cpu/vector/steps.h"

namespace megamoe::cpu {
namespace {

struct Portable {
  using Operand = float;
  using Sums = Floats;

#ifdef __aarch64__
  static constexpr int kRegisters = 32, kDecodingRows = 6;

  static MEGAMOE_INLINE Floats multiply_add(Floats sums, Bits weights, Bits inputs) {
    return vfmaq_f32(sums, Floats(weights), Floats(inputs));
  }

  static MEGAMOE_INLINE Floats widen(Halves halves) { return vcvt_f32_f16(float16x4_t(halves)); }

  static MEGAMOE_INLINE Bytes look_up_bytes(Bytes table, Bytes indices) {
    return Bytes(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
  }
#else
  static constexpr int kRegisters = 16, kDecodingRows = 1;

  // Unless the rows are f32, a product is exact, and this equals a fused multiply-add.
  static MEGAMOE_INLINE Floats multiply_add(Floats sums, Bits weights, Bits inputs) {
    return sums + Floats(weights) * Floats(inputs);
  }

  static MEGAMOE_INLINE Floats widen(Halves halves) {
    return from_f16(__builtin_convertvector(halves, Bits));
  }

  static MEGAMOE_INLINE Bytes look_up_bytes(Bytes table, Bytes indices) {
    Bytes found = {};
    MEGAMOE_UNROLL for (uint8_t i = 0; i < 16; ++i) found |= Bytes(indices == i) & table[i];
    return found;
  }
#endif
};

}  // namespace

constinit const Steps kPortableSteps = kSteps<Portable>;
constinit const InstructionSet kPortable = {"portable", f32_product<Portable>, &kPortableSteps};

}  // namespace megamoe::cpu
