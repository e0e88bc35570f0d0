// What the decoders in to_f32.h, to_bf16.h and to_int8.h have in common.
//
// A decoder is made from one vector of packs. Its `operator[](step)` gives a vector of operands,
// with the same column in each lane: what one multiply-add takes. No decoder rounds, and none
// passes through an f32 subnormal, which XLA's threads would flush to zero.
#pragma once

#include "cpu/vector/codes.h"

namespace megamoe::cpu {
namespace {

// For `Isa::Operand`, with the few instructions that `Isa` lends.
template <class Isa, class Codes, class Operand = typename Isa::Operand>
struct Decoder;

template <int kStepsInPack>
struct DecoderBase {
  static constexpr int kSteps = kStepsInPack;
  // A code is worth (operand - kOffset) * kUnit.
  static constexpr int kOffset = 0;
  static constexpr float kUnit = 1;
  // Whether a step takes every `kSteps`-th code of a pack, and not consecutive ones.
  static constexpr bool kStrided = false;
  // As in `Product`. It saves a shuffle where codes are widened through 16 bits.
  static constexpr bool kSplitPacks = false;
};

// For codes that are operands already.
struct Unchanged : DecoderBase<1> {
  Bits packs;

  MEGAMOE_INLINE explicit Unchanged(Bits packs) : packs(packs) {}
  MEGAMOE_INLINE Bits operator[](int) const { return packs; }
};

}  // namespace
}  // namespace megamoe::cpu
