// Multiplies scales into a panel's weights, where they change too often along the depth to be
// applied to sums. That is so in an input gradient, which sums across the stored groups.
#pragma once

#include <optional>

#include "cpu/vector/decoders.h"
#include "cpu/vector/packs.h"

namespace megamoe::cpu {
namespace {

// The scales or the zero points of a depth-first matrix, in which at least 16 neighbouring columns
// share theirs.
class GridByDepth {
 public:
  GridByDepth(const Weights& matrix, const void* grid, Dtype dtype, const Area& area, float unit)
      : part_shift_(std::countr_zero(unsigned(std::min(matrix.block_columns, +kPanelColumns)))) {
    for (int part = 0; part < kPanelColumns >> part_shift_; ++part) {
      const int column = area.first_column + std::min(part << part_shift_, area.columns - 1);
      uint32_t codes[kScaleBlock] = {};
      reader_for(dtype)(matrix, grid, area, column / matrix.block_columns, codes);
      for (int depth = 0; depth < kScaleBlock; depth += kLanes) {
        const Floats values = from_codes(load<Bits>(codes + depth), dtype) * unit;
        store(values_[part] + depth, values == values ? values : Floats(Bits{} + kQuietNan));
      }
    }
  }

  MEGAMOE_INLINE float at(int depth, int vector) const {
    return values_[vector * kLanes >> part_shift_][depth];
  }

 private:
  template <int kBits>
  static void read(const Weights& matrix, const void* grid, Area area, int block_idx,
                   uint32_t* codes) {
    const int shift = std::countr_zero(unsigned(matrix.group));
    const int64_t stride = matrix.column_blocks();
    int64_t index = (area.first_depth >> shift) * stride + block_idx;
    // A block of the depth shares one, or else each depth has its own.
    const int64_t step = matrix.group > 1 ? 0 : stride;
    MEGAMOE_UNROLL for (int depth = 0; depth < area.depth; ++depth, index += step) {
      const uint8_t* code =
          static_cast<const uint8_t*>(grid) + (kBits == 4 ? index >> 1 : index * (kBits / 8));
      if constexpr (kBits == 4) codes[depth] = *code >> (index & 1) * 4 & 0xF;
      if constexpr (kBits == 8) codes[depth] = *code;
      if constexpr (kBits == 16) codes[depth] = load<uint16_t>(code);
      if constexpr (kBits == 32) codes[depth] = load<uint32_t>(code);
    }
  }

  static decltype(&read<8>) reader_for(Dtype dtype) {
    const int bits = bits_of(dtype);
    return bits == 4 ? read<4> : bits == 8 ? read<8> : bits == 16 ? read<16> : read<32>;
  }

  const int part_shift_;
  alignas(Floats) float values_[kPanelColumns / kNvfp4Group][kScaleBlock];
};

constexpr uint16_t pair_source(int index) { return index % 2 * kLanes + index / 2; }

// Rounds both at once. A NaN must have zeros in its low half, as all here do.
MEGAMOE_INLINE Words as_bf16_pairs(Floats even, Floats odd) {
#ifdef __AVX512BF16__
  return Words(shuffle<uint16_t, pair_source>(to_bf16(even, odd)));
#else
  const Words kept = Words(Bits(even) >> 16 | (Bits(odd) & 0xFFFF0000));
  const Words dropped = Words((Bits(even) & 0xFFFF) | Bits(odd) << 16);
  return (dropped | (kept & 1)) > 0x8000 ? kept + 1 : kept;
#endif
}

// Turns an area's packs, in place, into packs of scaled bf16 or f32, and returns where those start.
// They end where the codes do, so they overwrite only those read.
template <class Decoder, Dtype kValues, bool kHasZeroPoints = false>
void* dequantize(const Weights& matrix, const Area& area, void* packs) {
  if (matrix.zero_points && !kHasZeroPoints) {
    return dequantize<Decoder, kValues, true>(matrix, area, packs);
  }
  constexpr int kValuesInPack = 32 / bits_of(kValues);
  const GridByDepth scales(matrix, matrix.scales, matrix.scale_dtype, area, Decoder::kUnit);
  std::optional<GridByDepth> zero_points;
  if (kHasZeroPoints) zero_points.emplace(matrix, matrix.zero_points, matrix.dtype, area, 1);
  const Packs* codes = static_cast<Packs*>(packs);
  Packs* const values =
      static_cast<Packs*>(packs) + kScaleBlock / Decoder::kSteps - kScaleBlock / kValuesInPack;
  const int end = round_up(area.depth, kMinGroup);
  for (int depth = 0; depth < end; depth += Decoder::kSteps, ++codes) {
    MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
      const Decoder decoder{Bits((*codes)[vector])};
      const auto value = [&](int step) MEGAMOE_INLINE_LAMBDA {
        Floats code = Floats(decoder[step]);
        if (kHasZeroPoints) code -= zero_points->at(depth + step, vector);
        return code * scales.at(depth + step, vector);
      };
      MEGAMOE_UNROLL for (int step = 0; step < Decoder::kSteps; step += kValuesInPack) {
        Bytes& pack = values[(depth + step) / kValuesInPack][vector];
        if constexpr (kValues == Dtype::kF32) {
          pack = Bytes(value(step));
        } else {
          pack = Bytes(as_bf16_pairs(value(step), value(step + 1)));
        }
      }
    }
  }
  return values;
}

template <Dtype kValues>
Preparation dequantizing(Dtype codes) {
  return CodeDtypes::choose(codes, []<Dtype kCodes>() -> Preparation {
    if constexpr (!is_wide_float(kCodes) && (kValues == Dtype::kBf16 || kValues == Dtype::kF32)) {
      return {ToF32<kCodes>::kSplitPacks, dequantize<ToF32<kCodes>, kValues>};
    }
    no_case_for("scales beside", name_of(kCodes));
  });
}

}  // namespace
}  // namespace megamoe::cpu
