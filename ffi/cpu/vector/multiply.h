// A panel of weights times rows: the vector units' one inner loop, for every format and instruction
// set.
//
// A lane is one column. It adds its products in one order along a span of the depth, and then
// adds the scaled sum to its total. So no bit depends on how many rows or vectors are taken at
// once, or on whether the panel was decoded beforehand.
//
// `Isa` supplies:
//   Operand, Sums            what it multiplies, and the vector that it adds the products to
//   RowDtypes                the rows that its operands hold exactly
//   Decoder<kCodes>          incomplete for the codes that they do not
//   kUnsignedWeights         for bytes alone: see to_int8.h
//   multiply_add(sum, w, x)  adds to each lane the products of the operands in that lane
//   kPacesRequests           if many rows should prefetch between passes, and not inside them
//   kPartDepth, end_part     if it must add in parts of a span: see isa/avx2.cc and isa/amx.cc
//   kSumRegisters            if the inner loop needs more than one for each of its `Sums`
#pragma once

#include <algorithm>
#include <type_traits>

#include "cpu/vector/decoders.h"
#include "cpu/vector/prefetcher.h"

namespace megamoe::cpu {
namespace {

constexpr int kPassRows = 6, kNarrowPassRows = 10;

// One trip through a panel, for as many rows as have their sums in the registers together.
struct Pass {
  const Panel& panel;
  const ChosenRows& rows;
  Totals totals;
  Prefetcher& prefetcher;
  Bits* packs;
  int first_row = 0;
};

// A panel's first pass decodes. If others follow, it leaves them the operands.
// Those are narrow if the panel's columns fit in one vector, as a low-rank adapter's do.
enum PassKind { kOnlyPass, kFirstPass, kLaterPass, kNarrowPass };

template <class Isa>
constexpr int kStepDepth = sizeof(uint32_t) / sizeof(typename Isa::Operand);

template <class Isa>
constexpr int kSumRegisters = [] {
  if constexpr (requires { Isa::kSumRegisters; }) return Isa::kSumRegisters;
  return 1;
}();

template <class Isa>
constexpr bool kPacesRequests = requires { requires Isa::kPacesRequests; };

// As `Product::busy_rows`: with these, each vector of packs takes six multiply-adds.
template <class Decoder>
constexpr int kBusyRows = ceil_div(6, Decoder::kSteps);

// A panel is decoded in place, since a second buffer would not fit in the L1 cache. Its operands
// end where its packs do, so they overwrite only packs that have been read.
template <class Isa, class Decoder>
MEGAMOE_INLINE Bits* operands_of(Bits* packs) {
  constexpr int kSteps = kScaleBlock / kStepDepth<Isa>;
  return packs - (kSteps - kSteps / Decoder::kSteps) * kPanelVectors;
}

template <class Isa, class Decoder, PassKind kKind, int kRows>
class Multiplier {
  using Block = RowBlock<typename Isa::Operand>;

  // Sums take three quarters of the registers, or half beside a decoder's.
  static constexpr int kMaxSums =
      kRegisters * (Decoder::kSteps == 1 ? 6 : 4) / 8 / kSumRegisters<Isa>;
  static constexpr int kAllVectors = kKind == kNarrowPass ? 1 : kPanelVectors;
  static constexpr int kVectors =
      std::min<int>(std::bit_floor<unsigned>(kMaxSums / kRows), kAllVectors);
  using Sums = typename Isa::Sums[kRows][kVectors];
  // With narrow vectors and nothing to decode, the loop's own instructions would show.
  static constexpr int kPacksPerTurn = Decoder::kSteps == 1 && kVectorBytes < kCacheLine ? 4 : 1;
  // With narrow vectors a later pass cannot spare the instructions.
  static constexpr bool kPrefetches =
      kKind < kLaterPass ||
      (kKind == kLaterPass && kVectorBytes == kCacheLine && !kPacesRequests<Isa>);
  // A first pass requests as much as it reads, or half if packing did the rest. A later one
  // requests a quarter, which is slow enough never to wait.
  static constexpr int kPrefetchedPerTurn = kPacksPerTurn * kVectors * kVectorBytes /
                                            (kKind >= kLaterPass          ? 4
                                             : kRows < kBusyRows<Decoder> ? 2
                                                                          : 1);
  static constexpr int kPackDepth = Decoder::kSteps * kStepDepth<Isa>;

 public:
  static MEGAMOE_OUTLINE void run(const Pass& pass) {
    Multiplier self(pass);
    for (int vector = 0; vector < kAllVectors; vector += kVectors) self.add_spans(pass, vector);
  }

 private:
  MEGAMOE_INLINE explicit Multiplier(const Pass& pass) : cursor_(pass.prefetcher) {
    MEGAMOE_UNROLL for (int row = 0; row < kRows; ++row) {
      blocks_[row] = &pass.rows.all.at<typename Isa::Operand>(
          pass.panel.block_idx, pass.rows.indices[pass.first_row + row]);
      share_scale_ &= load<uint32_t>(&blocks_[row]->scale) == load<uint32_t>(&blocks_[0]->scale);
    }
  }

  // For `kVectors` of the panel's vectors.
  MEGAMOE_INLINE void add_spans(const Pass& pass, int first_vector) {
    const Panel& panel = pass.panel;
    const Bits* packs = pass.packs + first_vector;
    Bits* operands = operands_of<Isa, Decoder>(pass.packs) + first_vector;
    const float* scales = panel.scales + first_vector * kLanes;
    const Totals totals = {pass.totals[pass.first_row] + first_vector * kLanes, pass.totals.stride};
    int64_t channel = 0, start_idx = first_of_span(panel.span);
    do {
      Sums sums;
      start(sums, start_idx++);
      const int64_t end = std::min<int64_t>(channel + panel.span, panel.depth);
      do {
        if constexpr (kPrefetches) cursor_.advance<kPrefetchedPerTurn>();
        MEGAMOE_UNROLL for (int i = 0; i < kPacksPerTurn; ++i) {
          add_packs(sums, packs, operands, channel, std::make_integer_sequence<int, kVectors>());
          packs += kPanelVectors;
          operands += Decoder::kSteps * kPanelVectors;
          channel += kPackDepth;
        }
        if constexpr (requires { Isa::kPartDepth; }) {
          if (channel < end && channel % Isa::kPartDepth == 0) end_part(sums);
        }
      } while (channel < end);
      if (share_scale_) {
        add_to_totals<true>(sums, scales, totals);
      } else {
        add_to_totals<false>(sums, scales, totals);
      }
      scales += kPanelVectors * kLanes;
    } while (channel < panel.depth);
  }

  MEGAMOE_INLINE void start(Sums& sums, int64_t start_idx) const {
    MEGAMOE_UNROLL for (int row = 0; row < kRows; ++row) {
      typename Isa::Sums sum = {};
      if constexpr (requires { requires Isa::kUnsignedWeights; }) {
        sum += blocks_[row]->starts[start_idx];
      }
      MEGAMOE_UNROLL for (int vector = 0; vector < kVectors; ++vector) sums[row][vector] = sum;
    }
  }

  template <int... kVector>
  MEGAMOE_INLINE void add_packs(Sums& sums, const Bits* packs, Bits* operands, int64_t channel,
                                std::integer_sequence<int, kVector...>) const {
    Decoder decoders[] = {Decoder{packs[kVector]}...};
    MEGAMOE_UNROLL for (int step = 0; step < Decoder::kSteps; ++step) {
      const Bits weights[] = {decoders[kVector][step]...};
      if constexpr (kKind == kFirstPass) {
        ((operands[step * kPanelVectors + kVector] = weights[kVector]), ...);
      }
      MEGAMOE_UNROLL for (int row = 0; row < kRows; ++row) {
        const Bits inputs =
            Bits{} + load<uint32_t>(blocks_[row]->operands + channel + step * kStepDepth<Isa>);
        auto& sum = sums[row];
        ((sum[kVector] = Isa::multiply_add(sum[kVector], weights[kVector], inputs)), ...);
      }
    }
  }

  static MEGAMOE_INLINE void end_part(Sums& sums) {
    MEGAMOE_UNROLL for (auto& row : sums) {
      MEGAMOE_UNROLL for (auto& sum : row) sum = Isa::end_part(sum);
    }
  }

  template <bool kShareScale>
  MEGAMOE_INLINE void add_to_totals(const Sums& sums, const float* scales, Totals totals) const {
    Floats factors[kVectors];
    float* total = totals.data;
    MEGAMOE_UNROLL for (int row = 0; row < kRows; ++row, total += totals.stride) {
      // Or the compiler would keep every row's address, and spill them.
      asm volatile("" : "+r"(total));
      const float row_scale = blocks_[row]->scale;
      MEGAMOE_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        const int lane = vector * kLanes;
        if (row == 0 || !kShareScale) factors[vector] = load<Floats>(scales + lane) * row_scale;
        store(total + lane,
              load<Floats>(total + lane) + to_floats(sums[row][vector]) * factors[vector]);
      }
    }
  }

  Cursor cursor_;
  const Block* blocks_[kRows];
  bool share_scale_ = true;  // As float rows do. It spares short spans a third of their scaling.
};

// For as many of `num_rows` as it can.
template <class Isa, class Decoder, PassKind kKind, int kMostRows>
MEGAMOE_INLINE void run_pass(const Pass& pass, int num_rows) {
  if constexpr (kMostRows > 1) {
    if (num_rows < kMostRows) return run_pass<Isa, Decoder, kKind, kMostRows - 1>(pass, num_rows);
  }
  Multiplier<Isa, Decoder, kKind, kMostRows>::run(pass);
}

template <class Isa, PassKind kKind>
void run_later_passes(Pass& pass, int requested_bytes) {
  // A narrow pass has one sum for each row, and so needs more rows to keep the units busy.
  constexpr int kRows = kKind == kNarrowPass ? kNarrowPassRows : kPassRows;
  const ChosenRows& rows = pass.rows;
  for (; pass.first_row < rows.count; pass.first_row += kRows) {
    // Before the rows, since a processor may drop the last of many requests.
    request<kIntoL1>(pass.prefetcher, requested_bytes);
    const int next = pass.first_row + kRows;
    for (int row = next; row < std::min(next + kRows, rows.count); ++row) {
      const auto& block =
          rows.all.at<typename Isa::Operand>(pass.panel.block_idx, rows.indices[row]);
      prefetch(&block, 0, sizeof(block));
    }
    run_pass<Isa, Unchanged, kKind, kRows>(pass, rows.count - pass.first_row);
  }
}

template <class Isa, class Decoder>
void multiply(const Panel& panel, const ChosenRows& rows, Totals totals, Prefetcher& prefetcher) {
  constexpr bool kDecodes = !std::is_base_of_v<Unchanged, Decoder>;
  constexpr int kFirstRows = kDecodes ? kDecodingRows : kPassRows;
  Pass pass = {panel, rows, totals, prefetcher, static_cast<Bits*>(panel.packs)};
  if (rows.count <= kFirstRows) {
    return run_pass<Isa, Decoder, kOnlyPass, kFirstRows>(pass, rows.count);
  }
  constexpr int kPanelBytes =
      kScaleBlock / kStepDepth<Isa> / Decoder::kSteps * kPanelVectors * kVectorBytes;
  constexpr int kPacedPasses = 8;  // Fewer would each request too much at once.
  const int passes = rows.count / kPassRows;
  const bool is_narrow = panel.columns <= kLanes;
  const bool is_paced = kPacesRequests<Isa> && passes >= kPacedPasses && !is_narrow;
  Prefetcher idle;
  Multiplier<Isa, Decoder, kDecodes ? kFirstPass : kOnlyPass, kFirstRows>::run(
      {panel, rows, totals, is_paced ? idle : prefetcher, pass.packs});
  pass.packs = operands_of<Isa, Decoder>(pass.packs);
  pass.first_row = kFirstRows;
  if (is_narrow) return run_later_passes<Isa, kNarrowPass>(pass, 0);
  run_later_passes<Isa, kLaterPass>(pass, is_paced ? kPanelBytes / (passes - 1) : 0);
}

}  // namespace
}  // namespace megamoe::cpu
