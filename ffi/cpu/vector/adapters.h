// An adapter's two products in the layer, 8 of its rank at a time.
//
// A panel would be mostly padding for either factor, and packing it would take a single token
// longer than all the rest. So these read the factors as they lie, round them, and multiply in f32.
#pragma once

#include "cpu/instruction_sets.h"
#include "cpu/vector/conversions.h"

namespace megamoe::cpu {
namespace {

// `count` vectors, from element `first` on, to every `stride`-th of `target`.
MEGAMOE_OUTLINE void load_rounded(const Factor& factor, int64_t first, int count, Floats* target,
                                  int stride) {
  const void* const values = factor.values;
  const auto load_all = [=](Dtype dtype, Dtype rounded_to) MEGAMOE_INLINE_LAMBDA {
    for (int64_t i = 0, index = first; i < count; ++i, index += kLanes) {
      target[i * stride] = rounded(load_as_floats(values, dtype, index), rounded_to);
    }
  };
  FloatDtypes::choose(factor.dtype, [&]<Dtype kDtype>() MEGAMOE_INLINE_LAMBDA {
    if (factor.rounded_to == kDtype) return load_all(kDtype, Dtype::kF32);
    FloatDtypes::choose(factor.rounded_to, [&]<Dtype kRoundedTo>() MEGAMOE_INLINE_LAMBDA {
      load_all(kDtype, kRoundedTo);
    });
  });
}

// The even or the odd lanes of `a`, and then those of `b`.
template <int kParity>
MEGAMOE_INLINE Floats unzip(Floats a, Floats b) {
  return Floats(shuffle<uint32_t, every_other<uint32_t, kParity>>(Bytes(a), Bytes(b)));
}

// The first factor is summed along the depth, in this many interleaved sums at any width of vector.
constexpr int kDepthLanes = 16;
constexpr int kDepthVectors = kDepthLanes / kLanes;

// Adds neighbours until each run of `kDepthLanes` floats has become one.
template <int kCount>
MEGAMOE_INLINE void fold(Floats (&vectors)[kCount]) {
  int count = kCount;
  MEGAMOE_UNROLL for (int left = kDepthLanes; left > 1; left /= 2, count = ceil_div(count, 2)) {
    MEGAMOE_UNROLL for (int i = 0; i < count; i += 2) {
      const Floats a = vectors[i], b = vectors[std::min(i + 1, count - 1)];
      vectors[i / 2] = unzip<0>(a, b) + unzip<1>(a, b);
    }
  }
}

using Ranks = Floats[kRankMultiple];

template <Dtype kDtype, int kRows>
MEGAMOE_OUTLINE void add_to_low(const void* const* rows, const Ranks* factor, int depth,
                                Totals low) {
  Floats all_sums[kRows * kRankMultiple * kDepthVectors];
  for (int vector = 0; vector < kDepthVectors; ++vector) {
    Ranks sums[kRows] = {};
    for (int channel = vector * kLanes; channel < depth; channel += kDepthLanes) {
      MEGAMOE_UNROLL for (int row = 0; row < kRows; ++row) {
        const Floats inputs = load_as_floats(rows[row], kDtype, channel);
        MEGAMOE_UNROLL for (int idx = 0; idx < kRankMultiple; ++idx) {
          sums[row][idx] = fused(inputs, factor[unsigned(channel) / kLanes][idx], sums[row][idx]);
        }
      }
    }
    MEGAMOE_UNROLL for (int row = 0; row < kRows; ++row) {
      MEGAMOE_UNROLL for (int idx = 0; idx < kRankMultiple; ++idx) {
        all_sums[(row * kRankMultiple + idx) * kDepthVectors + vector] = sums[row][idx];
      }
    }
  }
  fold(all_sums);
  using Row = Vector<float, kRankMultiple>;
  for (int row = 0; row < kRows; ++row) {
    Row before, more;
    std::memcpy(&before, low[row], sizeof(Row));
    std::memcpy(&more, reinterpret_cast<const uint8_t*>(all_sums) + row * sizeof(Row), sizeof(Row));
    before += more;
    std::memcpy(low[row], &before, sizeof(Row));
  }
}

void multiply_first_factor(const RaggedRows& rows, int count, Factor a, Totals low) {
  constexpr int kMostDepth = 1024;  // Of the factor, as fits in the L1 cache.
  constexpr int kRows = kRegisters >= 32 ? 3 : 1;
  std::fill_n(low.data, round_up(count * a.rank, kLanes), 0.0f);
  Ranks factor[kMostDepth / kLanes];
  for (int first_rank = 0; first_rank < a.rank; first_rank += kRankMultiple) {
    for (int first = 0; first < rows.width; first += kMostDepth) {
      const int depth = std::min(rows.width - first, kMostDepth);
      for (int idx = 0; idx < kRankMultiple; ++idx) {
        const int64_t start = int64_t{first_rank + idx} * rows.width + first;
        load_rounded(a, start, depth / kLanes, &factor[0][idx], kRankMultiple);
      }
      FloatDtypes::choose(rows.dtype, [&]<Dtype kDtype>() {
        for (int row = 0, taken; row < count; row += taken) {
          taken = count - row >= kRows ? kRows : 1;
          const void* starts[kRows];
          for (int i = 0; i < taken; ++i) starts[i] = address_in(rows, row + i, first);
          for (int next = row + taken; next < std::min(row + taken + kRows, count); ++next) {
            prefetch(address_in(rows, next, first), 0, depth * bytes_of(kDtype));
          }
          const auto add = taken == 1 ? add_to_low<kDtype, 1> : add_to_low<kDtype, kRows>;
          add(starts, factor, depth, {low[row] + first_rank, low.stride});
        }
      });
    }
  }
  for (int i = 0; i < count * a.rank; i += kLanes) {
    store(low.data + i, rounded(load<Floats>(low.data + i), a.rounded_to));
  }
}

constexpr int kFactorVectors = kWidestPanel / kLanes;

// For `kWidestPanel` columns. Each vector of the result holds a few columns' runs of ranks.
inline void load_columns(Factor b, int64_t first_column, int first_rank, Ranks* factor) {
  const int64_t size = bytes_of(b.dtype);
  b.values = static_cast<const uint8_t*>(b.values) + (first_column * b.rank + first_rank) * size;
  uint8_t together[kFactorVectors * sizeof(Ranks)];
  if (b.rank > kRankMultiple) {
    FloatDtypes::choose(b.dtype, [&]<Dtype kDtype>() MEGAMOE_INLINE_LAMBDA {
      constexpr int kRun = kRankMultiple * bytes_of(kDtype);
      for (int column = 0; column < kWidestPanel; ++column) {
        std::memcpy(together + column * kRun,
                    static_cast<const uint8_t*>(b.values) + column * b.rank * size, kRun);
      }
    });
    b.values = together;
  }
  load_rounded(b, 0, kFactorVectors * kRankMultiple, reinterpret_cast<Floats*>(factor), 1);
}

// Gives each vector one rank, and each lane one column.
MEGAMOE_INLINE void separate(const Ranks& runs, Ranks& ranks) {
  MEGAMOE_UNROLL for (int i = 0; i < kRankMultiple; ++i) ranks[i] = runs[i];
  MEGAMOE_UNROLL for (int round = 1; round < kRankMultiple; round *= 2) {
    Ranks next;
    MEGAMOE_UNROLL for (int i = 0; i < kRankMultiple / 2; ++i) {
      next[i] = unzip<0>(ranks[2 * i], ranks[2 * i + 1]);
      next[i + kRankMultiple / 2] = unzip<1>(ranks[2 * i], ranks[2 * i + 1]);
    }
    MEGAMOE_UNROLL for (int i = 0; i < kRankMultiple; ++i) ranks[i] = next[i];
  }
}

template <int kVectors>
MEGAMOE_INLINE void add_ranks(Totals low, const Ranks* runs, float scale, Totals totals, int rows) {
  Ranks factor[kVectors];
  MEGAMOE_UNROLL for (int vector = 0; vector < kVectors; ++vector)
      separate(runs[vector], factor[vector]);
  for (int row = 0; row < rows; ++row) {
    Floats sums[kVectors] = {};
    MEGAMOE_UNROLL for (int idx = 0; idx < kRankMultiple; ++idx) {
      const Floats input = splat(low[row][idx]);
      MEGAMOE_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        sums[vector] = fused(input, factor[vector][idx], sums[vector]);
      }
    }
    MEGAMOE_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      float* total = totals[row] + vector * kLanes;
      store(total, load<Floats>(total) + scale * sums[vector]);
    }
  }
}

void add_second_factor(Totals low, Factor b, float scale, const TileTotals& totals) {
  constexpr int kVectors = kRegisters / 16;
  for (int first = 0; first < totals.columns; first += kWidestPanel) {
    for (int first_rank = 0; first_rank < b.rank; first_rank += kRankMultiple) {
      Ranks factor[kFactorVectors];
      load_columns(b, first, first_rank, factor);
      for (int vector = 0; vector < kFactorVectors; vector += kVectors) {
        add_ranks<kVectors>({low.data + first_rank, low.stride}, factor + vector, scale,
                            {totals.data + first + vector * kLanes, totals.stride}, totals.rows);
      }
    }
  }
}

}  // namespace
}  // namespace megamoe::cpu
