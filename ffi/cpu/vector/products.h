// Makes the `Product` of an instruction set and a type of codes, and finds it by its format.
#pragma once

#include "cpu/vector/multiply.h"
#include "cpu/vector/to_bf16.h"
#include "cpu/vector/to_f32.h"
#include "cpu/vector/to_int8.h"

namespace megamoe::cpu {
namespace {

MEGAMOE_INLINE void store_operands(float* target, Floats x) { store(target, x); }

MEGAMOE_INLINE void store_operands(Bf16* target, Floats x) {
  store_low_halves(target, Bits(x) >> 16);
}

MEGAMOE_INLINE void store_operands(int8_t* target, Floats x) {
  store(target, __builtin_convertvector(__builtin_convertvector(x, Ints), Vector<int8_t, kLanes>));
}

// The channel that a strided decoder pairs with the operand at `index`.
template <class Operand, int kSteps>
constexpr Operand strided_channel(int index) {
  constexpr int kStepDepth = sizeof(uint32_t) / sizeof(Operand), kPackDepth = kSteps * kStepDepth;
  const int place = index % kPackDepth;
  return index - place + place / kStepDepth + place % kStepDepth * kSteps;
}

inline void fill_starts(RowBlock<int8_t>& block, int offset) {
  constexpr int kFirstQuarter = first_of_span(kMinGroup);
  for (int quarter = 0; quarter < 4; ++quarter) {
    int32_t sum = 0;
    for (int i = 0; i < kMinGroup; ++i) sum += block.operands[quarter * kMinGroup + i];
    block.starts[kFirstQuarter + quarter] = -offset * sum;
  }
  for (int i = kFirstQuarter - 1; i >= 0; --i) {
    block.starts[i] = block.starts[2 * i + 1] + block.starts[2 * i + 2];
  }
}

template <class Isa, class Decoder>
void store_block(const Rows& rows, int block_idx, int row, const float* values, float scale) {
  using Operand = typename Isa::Operand;
  RowBlock<Operand>& block = rows.at<Operand>(block_idx, row);
  Operand* operands = block.operands;
  block.scale = scale * Decoder::kUnit;
  for (int i = 0; i < kScaleBlock; i += kLanes) {
    store_operands(operands + i, load<Floats>(values + i));
  }
  if constexpr (Decoder::kOffset != 0) fill_starts(block, Decoder::kOffset);
  // Reordering the rows once is cheaper than putting every weight in order.
  if constexpr (Decoder::kStrided) {
    constexpr auto kChannel = strided_channel<Operand, Decoder::kSteps>;
    for (int i = 0; i < kScaleBlock; i += kVectorBytes / sizeof(Operand)) {
      store(operands + i, shuffle<Operand, kChannel>(load<Bytes>(operands + i)));
    }
  }
}

template <class Isa, class Codes>
constexpr Product kProduct = {sizeof(RowBlock<typename Isa::Operand>),
                              Decoder<Isa, Codes>::kSplitPacks, kBusyRows<Decoder<Isa, Codes>>,
                              store_block<Isa, Decoder<Isa, Codes>>,
                              multiply<Isa, Decoder<Isa, Codes>>};

// Null if `weights` is none of these.
template <class Isa, class... Codes>
const Product* product_among(Dtype weights) {
  const Product* found = nullptr;
  ((found = Codes::kDtype == weights ? &kProduct<Isa, Codes> : found), ...);
  return found;
}

// These three find the product of each type of operand, for the formats that it holds exactly.

template <class Isa>
const Product* f32_product(Dtype weights, Dtype rows) {
  if (!is_wide_float(rows) && rows != Dtype::kE4m3 && rows != Dtype::kS8) return nullptr;
  return product_among<Isa, F32Codes, Bf16Codes, F16Codes, E4m3Codes, Int8Codes, Int4Codes,
                       E2m1Codes>(weights);
}

template <class Isa>
const Product* bf16_product(Dtype weights, Dtype rows) {
  if (rows != Dtype::kBf16 && rows != Dtype::kE4m3) return nullptr;
  return product_among<Isa, Bf16Codes, E4m3Codes, Int8Codes, Int4Codes, E2m1Codes>(weights);
}

template <class Isa, class IsaFor4Bits = Isa>
const Product* int8_product(Dtype weights, Dtype rows) {
  if (rows != Dtype::kS8) return nullptr;
  if (weights == Dtype::kS8) return &kProduct<Isa, Int8Codes>;
  return product_among<IsaFor4Bits, Int4Codes, E2m1Codes>(weights);
}

}  // namespace
}  // namespace megamoe::cpu
