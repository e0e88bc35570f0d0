// 64-bit Arm with the dot product extension, where one instruction multiplies four depths of bytes.
#define MEGAMOE_VECTOR_BYTES 16

#include <arm_neon.h>

#include "cpu/vector/products.h"
#include "cpu/work.h"

namespace megamoe::cpu {
namespace {

struct NeonDot {
  using Operand = int8_t;
  using Sums = Ints;
  static constexpr int kRegisters = 32, kDecodingRows = 6;
  static constexpr bool kUnsignedWeights = false;

  static MEGAMOE_INLINE Ints multiply_add(Ints sums, Bits weights, Bits inputs) {
    return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(inputs)));
  }

  static MEGAMOE_INLINE Bytes look_up_bytes(Bytes table, Bytes indices) {
    return Bytes(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
  }
};

const Product* product_for(Dtype weights, Dtype rows) {
  const Product* own = int8_product<NeonDot>(weights, rows);
  return own ? own : kPortable.product_for(weights, rows);
}

}  // namespace

constinit const InstructionSet kNeonDot = {"neon_dot", product_for, &kPortableSteps};

}  // namespace megamoe::cpu
