// Makes the `Product` of an instruction set and a type of codes.
#pragma once

#include "cpu/instruction_sets.h"
#include "cpu/vector/dequantize.h"
#include "cpu/vector/multiply.h"
#include "cpu/vector/streams.h"

namespace megamoe::cpu {
namespace {

MEGAMOE_INLINE void store_operands(float* target, Floats x) { store(target, x); }

MEGAMOE_INLINE void store_operands(uint16_t* target, Floats x) {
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

// Times `factor`, and in the same order at every vector width.
template <class Sum>
void sum_spans(const float* values, float factor, Sum* sums) {
  constexpr int kFirstQuarter = first_of_span(kMinGroup);
  for (int quarter = 0; quarter < 4; ++quarter) {
    Vector<float, 4> sum = {};
    for (int i = 0; i < kMinGroup; i += 4) {
      sum += load<decltype(sum)>(values + quarter * kMinGroup + i);
    }
    sums[kFirstQuarter + quarter] = ((sum[0] + sum[1]) + (sum[2] + sum[3])) * factor;
  }
  for (int i = kFirstQuarter - 1; i >= 0; --i) sums[i] = sums[2 * i + 1] + sums[2 * i + 2];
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
  if constexpr (Decoder::kOffset != 0) sum_spans(values, -Decoder::kOffset, block.starts);
  if (rows.have_sums) sum_spans(values, scale, block.sums);
  // Reordering the rows once is cheaper than putting every weight in order.
  if constexpr (Decoder::kStrided) {
    constexpr auto kChannel = strided_channel<Operand, Decoder::kSteps>;
    for (int i = 0; i < kScaleBlock; i += kVectorBytes / sizeof(Operand)) {
      store(operands + i, shuffle<Operand, kChannel>(load<Bytes>(operands + i)));
    }
  }
}

template <class Isa, Dtype kCodes>
using DecoderOf = typename Isa::template Decoder<kCodes>;

template <class Isa, class Decoder>
constexpr bool kTakesBf16InOrder =
    sizeof(typename Isa::Operand) == 2 && !Decoder::kStrided && Decoder::kUnit == 1;

template <class Isa, class Decoder>
constexpr decltype(Product::stream) stream_of() {
  if constexpr (std::is_same_v<typename Isa::Operand, int8_t>) return stream<Isa, Decoder>;
  return nullptr;
}

template <class Isa, Dtype kCodes>
constexpr Product kProduct = {.row_block_bytes = sizeof(RowBlock<typename Isa::Operand>),
                              .split_packs = DecoderOf<Isa, kCodes>::kSplitPacks,
                              .busy_rows = kBusyRows<DecoderOf<Isa, kCodes>>,
                              .takes_bf16_in_order = kTakesBf16InOrder<Isa, DecoderOf<Isa, kCodes>>,
                              .store_block = store_block<Isa, DecoderOf<Isa, kCodes>>,
                              .multiply = multiply<Isa, DecoderOf<Isa, kCodes>>,
                              .dequantizing = dequantizing<kCodes>,
                              .stream = stream_of<Isa, DecoderOf<Isa, kCodes>>()};

// Null unless the operands of `Isa` hold both exactly.
template <class Isa>
const Product* product_in(Dtype weights, Dtype rows) {
  if (!CodeDtypes::has(weights) || !Isa::RowDtypes::has(rows)) return nullptr;
  return CodeDtypes::choose(weights, []<Dtype kCodes>() -> const Product* {
    if constexpr (requires { sizeof(DecoderOf<Isa, kCodes>); }) return &kProduct<Isa, kCodes>;
    return nullptr;
  });
}

}  // namespace
}  // namespace megamoe::cpu
