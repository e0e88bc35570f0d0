// AMX, whose matrix unit multiplies 16 rows by 16 columns by 32 depths of bf16 in one instruction.
#define MEGAMOE_VECTOR_BYTES 64

#include "cpu/isa/amx_passes.h"
#include "cpu/isa/amx_strip.h"
#include "cpu/vector/products.h"

namespace megamoe::cpu {
namespace {

constexpr uint32_t kOdd = 0xFFFF0000;  // Of a pair of depths.

// Intel's manual fixes the order in which TDPBF16PS adds. The even and the odd depths of a part,
// which is the instruction's 32, are summed apart, added to each other, and then to the parts
// before.
struct PairSums {
  Floats before, even, odd;
};

MEGAMOE_INLINE Floats to_floats(PairSums sums) { return sums.before + (sums.even + sums.odd); }

// The same bits from vectors, which are quicker for very few rows. The matrix unit always flushes
// subnormals, and on XLA's threads vectors do too.
struct Amx : InBf16 {
  using Sums = PairSums;
  static constexpr int kMostRows = 2, kSumRegisters = 3, kPartDepth = amx::kDepth;

  static MEGAMOE_INLINE Sums multiply_add(Sums sums, Bits weights, Bits inputs) {
    sums.even = _mm512_fmadd_ps(Floats(weights << 16), Floats(inputs << 16), sums.even);
    sums.odd = _mm512_fmadd_ps(Floats(weights & kOdd), Floats(inputs & kOdd), sums.odd);
    return sums;
  }

  static MEGAMOE_INLINE Sums end_part(Sums sums) { return {to_floats(sums), Floats{}, Floats{}}; }
};

// Only bf16 weights and NVFP4's can end inside a part. The rows have zeros there already.
Panel with_whole_parts(Panel panel) {
  const int depth = std::exchange(panel.depth, round_up(panel.depth, amx::kDepth));
  Bits* const packs = static_cast<Bits*>(panel.packs);
  std::fill(packs + depth / 2 * kPanelVectors, packs + panel.depth / 2 * kPanelVectors, Bits{});
  return panel;
}

// In place.
template <class Decoder>
Bits* decode(const Panel& panel, Prefetcher& prefetcher) {
  Bits* packs = static_cast<Bits*>(panel.packs);
  Bits* const operands = operands_of<Amx, Decoder>(packs);
  if constexpr (Decoder::kSteps > 1) {
    Cursor cursor(prefetcher);
    for (int first = 0; first < panel.depth / 2; first += Decoder::kSteps) {
      cursor.advance<kPanelVectors * kVectorBytes / 2>();
      MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        const Decoder decoder{*packs++};
        MEGAMOE_UNROLL for (int step = 0; step < Decoder::kSteps; ++step) {
          operands[(first + step) * kPanelVectors + vector] = decoder[step];
        }
      }
    }
  }
  return operands;
}

// NVFP4's spans are shorter than a part. But a code times its scale is exact in bf16, so the panel
// becomes one of such weights.
template <class Decoder>
Panel with_scales_inside(Panel panel, Prefetcher& prefetcher) {
  static constexpr auto kOnes = tabulate<float, kPanelVectors * kLanes>([](int) { return 1; });
  Bits* pairs = decode<Decoder>(panel, prefetcher);
  const float* scales = std::exchange(panel.scales, kOnes.data());
  panel.packs = pairs, panel.span = kScaleBlock;
  for (int depth = 0; depth < panel.depth; depth += 2) {
    MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector, ++pairs) {
      const Floats scale =
          load<Floats>(scales + (depth / kNvfp4Group * kPanelVectors + vector) * kLanes);
      *pairs = Bits(Floats(*pairs << 16) * scale) >> 16 | Bits(Floats(*pairs & kOdd) * scale);
    }
  }
  return panel;
}

template <class Decoder>
void multiply_by_size(const Panel& ragged, const ChosenRows& rows, Totals totals,
                      Prefetcher& prefetcher) {
  if constexpr (std::is_same_v<Decoder, ToBf16<Dtype::kE2m1>>) {
    if (ragged.span == kNvfp4Group) {
      const Panel scaled = with_scales_inside<Decoder>(ragged, prefetcher);
      return multiply_by_size<ToBf16<Dtype::kBf16>>(scaled, rows, totals, prefetcher);
    }
  }
  const Panel panel = Decoder::kSteps == 1 ? with_whole_parts(ragged) : ragged;
  if (rows.count <= Amx::kMostRows) {
    const Pass pass = {panel, rows, totals, prefetcher, static_cast<Bits*>(panel.packs)};
    return run_pass<Amx, Decoder, kOnlyPass, Amx::kMostRows>(pass, rows.count);
  }
  const Bits* operands = decode<Decoder>(panel, prefetcher);
  if (panel.span == 128) return AmxPasses<128>::run(panel, operands, rows, totals, prefetcher);
  if (panel.span == 64) return AmxPasses<64>::run(panel, operands, rows, totals, prefetcher);
  if (panel.span == 32) return AmxPasses<32>::run(panel, operands, rows, totals, prefetcher);
  no_case_for("a span of", panel.span);
}

template <Dtype kCodes>
constexpr Product kProduct<Amx, kCodes> = {

    .row_block_bytes = sizeof(RowBlock<Bf16>),
    .split_packs = ToBf16<kCodes>::kSplitPacks,
    .busy_rows = 3 * amx::kRows + 1,
    .takes_bf16_in_order = kTakesBf16InOrder<Amx, ToBf16<kCodes>>,
    .store_block = store_block<Amx, ToBf16<kCodes>>,
    .multiply = multiply_by_size<ToBf16<kCodes>>,
    .dequantizing = dequantizing<kCodes>,
    .acquire = amx::acquire,
    .release = amx::release};

void multiply_outer(const RaggedOuter& problem, const OuterTile& tile, void* room) {
  amx::acquire();
  OuterProduct<Amx, Dtype::kBf16, AmxStrip>::run(problem, tile, room);
  amx::release();
}

}  // namespace

constinit const InstructionSet kAmx = {.name = "amx",
                                       .own_product = product_in<Amx>,
                                       .base = &kAvx512Vnni,
                                       .multiply_bf16_outer = multiply_outer};

}  // namespace megamoe::cpu
