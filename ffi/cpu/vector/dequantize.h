// Multiplies scales into a panel's weights, where they change too often along the depth to be
// applied to sums. That is so in an input gradient, which sums across the stored groups.
#pragma once

#include "cpu/vector/packs.h"
#include "cpu/vector/to_f32.h"

namespace megamoe::cpu {
namespace {

// For a depth-first matrix, in which at least 32 neighbouring columns share their scales.
class ScalesByDepth {
 public:
  ScalesByDepth(const Weights& matrix, const Area& area, float unit) {
    const Window window = scales_in(matrix, area);
    const int bytes = bytes_of(matrix.scale_dtype);
    const int shift = std::countr_zero(unsigned(matrix.group));
    for (int part = 0; part < kParts; ++part) {
      const uint8_t* first = window.start + std::min(part * bytes, window.run_bytes - bytes);
      uint32_t codes[kScaleBlock] = {};
      for (int depth = 0; depth < area.depth; ++depth) {
        const uint8_t* code = first + (depth >> shift) * window.stride;
        codes[depth] = bytes == 1   ? *code
                       : bytes == 2 ? load<uint16_t>(code)
                                    : load<uint32_t>(code);
      }
      for (int depth = 0; depth < kScaleBlock; depth += kLanes) {
        store(scales_[part] + depth,
              from_codes(load<Bits>(codes + depth), matrix.scale_dtype) * unit);
      }
    }
  }

  MEGAMOE_INLINE float at(int depth, int vector) const {
    return scales_[vector * kLanes / kMinGroup][depth];
  }

 private:
  static constexpr int kParts = ceil_div(kPanelColumns, kMinGroup);

  alignas(Floats) float scales_[kParts][kScaleBlock];
};

// As `Product::dequantize`. The values end where the codes do, so they overwrite only those read.
template <class Decoder, Dtype kValues>
void* dequantize(const Weights& matrix, const Area& area, void* packs) {
  constexpr int kValuesInPack = 32 / bits_of(kValues);
  const ScalesByDepth scales(matrix, area, Decoder::kUnit);
  const Packs* codes = static_cast<Packs*>(packs);
  Packs* const values =
      static_cast<Packs*>(packs) + kScaleBlock / Decoder::kSteps - kScaleBlock / kValuesInPack;
  const int end = round_up(area.depth, kMinGroup);
  for (int depth = 0; depth < end; depth += Decoder::kSteps, ++codes) {
    MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
      const Decoder decoder{Bits((*codes)[vector])};
      const auto value = [&](int step) MEGAMOE_INLINE_LAMBDA {
        return Floats(decoder[step]) * scales.at(depth + step, vector);
      };
      MEGAMOE_UNROLL for (int step = 0; step < Decoder::kSteps; step += kValuesInPack) {
        Bytes& pack = values[(depth + step) / kValuesInPack][vector];
        if constexpr (kValues == Dtype::kF32) {
          pack = Bytes(value(step));
        } else {
          pack = Bytes(to_bf16(value(step)) | to_bf16(value(step + 1)) << 16);
        }
      }
    }
  }
  return values;
}

template <class Isa, class... Codes>
Product dequantizing(Product product, Dtype codes, Dtype values) {
  const auto adapt = [&]<class Decoder>(std::type_identity<Decoder>) {
    product.split_packs = Decoder::kSplitPacks;
    product.dequantize = values == Dtype::kF32 ? dequantize<Decoder, Dtype::kF32>
                                               : dequantize<Decoder, Dtype::kBf16>;
  };
  ((Codes::kDtype == codes ? adapt(std::type_identity<Decoder<Isa, Codes>>()) : void()), ...);
  return product;
}

}  // namespace
}  // namespace megamoe::cpu
