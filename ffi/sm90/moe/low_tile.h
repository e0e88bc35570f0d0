// A low tile: a tile's rows times 16 ranks of its adapters' first factors. The math warps read both
// straight from global memory, while the loader fills the ring for their next tile.
//
// It is bound by the latency of those reads, so a team of warps shares out the depth. A team has
// the same size in every variant of a format, and so the sums have the same bits.
#pragma once

#include <array>

#include "gpu/meeting.h"
#include "gpu/row_block.h"
#include "sm90/moe/adapters.h"

namespace megamoe::moe {

template <class Recipe>
class LowTile {
  static constexpr RowForm kForm = Recipe::kRowForm;
  static constexpr int kTeamWarps = kForm.permuted ? 8 : 4;
  static constexpr int kTeams = Recipe::kMathWarps / kTeamWarps;
  // A team takes this many groups of 8 rows in a turn. A group's sums are 16 ranks by its rows.
  static constexpr int kGroups = 4, kTurnRows = 8 * kGroups;
  static_assert(Recipe::kMathWarps % kTeamWarps == 0 && kLowTileRanks == kWarpRows);
  using Sums = hw::Vector<float, 4>;

  // A lane's share of a block of one row, as it was loaded and as operands.
  struct Row {
    Packed<kForm.dtype, RowBlock::kValues> codes;
    float scale;
  };
  using Pairs = std::array<uint32_t, RowBlock::kValues / 2>;

 public:
  using Staging = hw::InShared<Sums>[Recipe::kMathWarps][kGroups][hw::kWarpSize];

  DEVICE LowTile(const Layer& layer, const Tile& tile, Staging& staging, int warp)
      : layer_(layer), tile_(tile), staging_(staging), warp_(hw::from_here_on(warp)) {}

  // For all math warps. In each round of a turn, a warp takes one block of the depth. Turns and
  // rounds share a loop: with two, ptxas gives the main loop no uniform registers.
  DEVICE void multiply() {
    const Team math = {kMathBarrier, Recipe::kMathThreads};
    const FirstFactor factors[2] = {FirstFactor::at(layer_, tile_, first_rank(0)),
                                    FirstFactor::at(layer_, tile_, first_rank(has_ranks(1)))};
    const unsigned rounds = ceil_div(factors[0].depth, kTeamWarps * kScaleBlock);
    const unsigned turns = ceil_div(tile_.rows, kTeams * kTurnRows);
    const int team = kTeams > 1 ? warp_ / kTeamWarps : 0, member = warp_ % kTeamWarps;
    Sums sums[kGroups] = {};
    math.sync();  // The last epilogue has read what it staged in the same memory.
#pragma unroll 1
    for (unsigned idx = 0; idx < turns * rounds; ++idx) {
      const int first_row = (idx / rounds * kTeams + team) * kTurnRows;
      const int first = (idx % rounds * kTeamWarps + member) * kScaleBlock;
      if (first_row < tile_.rows && first < factors[0].depth)
        add_block(sums, factors, first_row, first);
      if (idx % rounds < rounds - 1) continue;
#pragma unroll
      for (int i = 0; i < kGroups; ++i) staging_[warp_][i][own_lane()] = sums[i], sums[i] = {};
      math.sync();
      if (member < kGroups) store_group(first_row, member);
      math.sync();
    }
  }

 private:
  DEVICE int first_rank(int half) const { return tile_.first_column + half * kRankMultiple; }
  DEVICE bool has_ranks(int half) const {
    return first_rank(half) < ranks_of(layer_.problem.routed, tile_.kind);
  }

  // The factors and the first group are all on their way before any is used. The other groups wait
  // for the registers that rounding the factors frees.
  DEVICE void add_block(Sums (&sums)[kGroups], const FirstFactor (&factors)[2], int first_row,
                        int first) const {
    const int depth = factors[0].depth;
    Row rows[kGroups] = {load_group(first_row, first, depth)};
    const RowBlock blocks[2] = {load_factor(factors[0], first), load_factor(factors[1], first)};
    with_backward_dtype<kForm>(layer_, [&](auto type) {
      constexpr Dtype kType = decltype(type)::value;
      const Pairs ranks[2] = {rounded<kType>(blocks[0].values), rounded<kType>(blocks[1].values)};
      add_product<kType>(sums[0], ranks, rows[0]);
      if (first_row + 8 >= tile_.rows) return;
#pragma unroll
      for (int i = 1; i < kGroups; ++i) rows[i] = load_group(first_row + 8 * i, first, depth);
#pragma unroll
      for (int i = 1; i < kGroups; ++i) add_product<kType>(sums[i], ranks, rows[i]);
    });
  }

  // In the order in which it lies. Padding takes the last row, and what is past the edge is zero.
  DEVICE Row load_group(int first_row, int first, int depth) const {
    const TiledRows& source = rows_of(layer_, tile_);
    const int own =
        first_row_of(tile_) + min(first_row + fragment_row(0, own_lane()), tile_.rows - 1);
    const uint8_t* start = source.codes + int64_t{own} * source.row_bytes;
    Row row = {};
    if constexpr (kForm.scaled()) {
      row.scale = hw::load(source.scales + int64_t{first / kScaleBlock} * source.capacity + own);
    }
    if constexpr (kForm.permuted) {
      row.codes.load(start, first + RowBlock::first_permuted());
    } else {
      row.codes = RowBlock::load_codes<kForm.dtype>(start, first, depth - first);
    }
    return row;
  }

  // In the order of the rows.
  static DEVICE RowBlock load_factor(const FirstFactor& factor, int first) {
    RowBlock block;
    const int element = fragment_row(0, own_lane()) * factor.depth + first;
    with_wide_float(factor.dtype, [&](auto type) {
      block.load<decltype(type)::value>(factor.rows, element, factor.depth - first);
    });
    return kForm.permuted ? block.permuted<kForm.dtype>() : block;
  }

  template <Dtype kType>
  static DEVICE Pairs rounded(const float* values) {
    return hw::bit_cast<Pairs>(Packed<kType, RowBlock::kValues>::from(values));
  }

  template <Dtype kType>
  static DEVICE Pairs values_of(const Row& row) {
    if constexpr (kForm.scaled()) {
      float values[RowBlock::kValues];
#pragma unroll
      for (int i = 0; i < RowBlock::kValues; ++i) values[i] = row.codes[i] * row.scale;
      return rounded<kType>(values);
    } else {
      return hw::bit_cast<Pairs>(row.codes);
    }
  }

  template <Dtype kType>
  static DEVICE void add_product(Sums& sums, const Pairs (&ranks)[2], const Row& row) {
    const Pairs values = values_of<kType>(row);
#pragma unroll
    for (size_t i = 0; i < values.size(); ++i) {
      hw::warp_mma<kType>(sums.at, {ranks[0][i], ranks[1][i]}, values[i]);
    }
  }

  // Adds up one group's sums over the team, in the order of its warps.
  DEVICE void store_group(int first_row, int group) const {
    const int lane = own_lane();
    Sums total = {};
#pragma unroll
    for (int other = 0; other < kTeamWarps; ++other) {
      const Sums part = staging_[warp_ - group + other][group][lane];
#pragma unroll
      for (int i = 0; i < 4; ++i) total.at[i] += part.at[i];
    }
    // A lane has two rows of a rank. It trades with the lane of the next for two ranks of one row.
    const int odd = fragment_row(0, lane) % 2, row = first_row + fragment_column(group, lane) + odd;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* own = total.at + value_idx(0, half);
      const float traded = hw::shuffle(odd ? own[0] : own[1], lane ^ 4);
      uint32_t pair;
      with_backward_dtype<kForm>(layer_, [&](auto type) {
        pair = pack<decltype(type)::value>(odd ? traded : own[0], odd ? own[1] : traded);
      });
      if (row >= tile_.rows || !has_ranks(half)) continue;
      uint16_t* ranks =
          low_row(layer_, tile_, row) + first_rank(0) + fragment_row(half, lane) - odd;
      hw::store(reinterpret_cast<uint32_t*>(ranks), pair);
    }
  }

  const Layer& layer_;
  const Tile& tile_;
  Staging& staging_;
  unsigned warp_;
};

}  // namespace megamoe::moe
