// A tile of a weight gradient, which sums over rows.
//
// Both operands are copied into *strips*: a panel's width of channels, with a step for each row, or
// for each pair of rows in bf16. Neither needs transposing, since a channel of lhs is broadcast.
// The sums stay in registers over all the steps, and go from there to the result.
#pragma once

#include "cpu/instruction_sets.h"
#include "cpu/vector/multiply.h"
#include "cpu/vector/packs.h"

namespace megamoe::cpu {
namespace {

template <class Isa, Dtype kDtype>
MEGAMOE_INLINE void store_step(const uint8_t* const* rows, int offset, Packs& step) {
  if constexpr (kStepDepth<Isa> == 1) {
    MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
      step[vector] = Bytes(load_as_floats(rows[0] + offset, kDtype, vector * kLanes));
    }
  } else {
    MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; vector += 2) {
      interleave<uint16_t>(load<Bytes>(rows[0] + offset), load<Bytes>(rows[1] + offset),
                           step + vector);
      offset += kVectorBytes;
    }
  }
}

// The area's columns are channels, and its depth is rows. Zeros fill the strips and their `steps`.
template <class Isa, Dtype kDtype>
MEGAMOE_OUTLINE void store_strips(const RaggedRows& operand, Area area, int steps, Packs* strips) {
  constexpr int kRows = kStepDepth<Isa>, kStripBytes = kPanelColumns * bytes_of(kDtype);
  static constexpr uint8_t kZeros[kOuterColumns * bytes_of(kDtype)] = {};
  const int bytes = area.columns * bytes_of(kDtype), whole = bytes / kStripBytes;
  uint8_t rest[kRows][kStripBytes] = {};
  for (int step = 0; step < steps; ++step) {
    const uint8_t* rows[kRows];
    for (int i = 0, row = step * kRows; i < kRows; ++i, ++row) {
      rows[i] = row < area.depth ? address_in(operand, area.first_depth + row, area.first_column)
                                 : kZeros;
    }
    for (int strip = 0; strip < whole; ++strip) {
      store_step<Isa, kDtype>(rows, strip * kStripBytes, strips[strip * steps + step]);
    }
    if (bytes % kStripBytes == 0) continue;
    for (int i = 0; i < kRows; ++i) {
      std::memcpy(rest[i], rows[i] + whole * kStripBytes, bytes % kStripBytes);
      rows[i] = rest[i];
    }
    store_step<Isa, kDtype>(rows, 0, strips[whole * steps + step]);
  }
}

using StripSums = Floats[kPanelVectors];

// One strip of lhs, which multiplies strips of rhs a few of its channels at a time.
template <class Isa>
class VectorStrip {
 public:
  static constexpr int kStepMultiple = 1, kMostChannels = kPassRows;

  VectorStrip(const Packs* packs, int steps) : packs_(packs), steps_(steps) {}

  // How many of those that are left to take next. Fewer than four would leave units idle.
  static int channels_of(int left) { return left <= 4 || left == 8 ? 4 : kPassRows; }

  void multiply(int first_channel, int channels, const Packs* rhs, StripSums* sums) const {
    (channels == 4 ? pass<4> : pass<kPassRows>)(packs_, first_channel, rhs, steps_, sums);
  }

 private:
  template <int kChannels>
  static MEGAMOE_OUTLINE void pass(const Packs* lhs, int first_channel, const Packs* rhs, int steps,
                                   StripSums* results) {
    constexpr int kVectors = kRegisters / 8;
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      Floats sums[kChannels][kVectors] = {};
      const uint32_t* inputs = reinterpret_cast<const uint32_t*>(lhs) + first_channel;
      for (int step = 0; step < steps; ++step, inputs += kPanelColumns) {
        MEGAMOE_UNROLL for (int channel = 0; channel < kChannels; ++channel) {
          const Bits input = Bits{} + load<uint32_t>(inputs + channel);
          MEGAMOE_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
            Floats& sum = sums[channel][vector];
            sum = Isa::multiply_add(sum, Bits(rhs[step][first + vector]), input);
          }
        }
      }
      MEGAMOE_UNROLL for (int channel = 0; channel < kChannels; ++channel) {
        MEGAMOE_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
          results[channel][first + vector] = sums[channel][vector];
        }
      }
    }
  }

  const Packs* const packs_;
  const int steps_;
};

template <class Isa, Dtype kDtype, class Strip = VectorStrip<Isa>>
class OuterProduct {
 public:
  static void run(const RaggedOuter& problem, const OuterTile& tile, void* room) {
    OuterProduct(problem, tile).add_group(static_cast<Packs*>(room));
  }

 private:
  OuterProduct(const RaggedOuter& problem, const OuterTile& tile)
      : problem_(problem), tile_(tile) {}

  // Takes the group's rows `kOuterDepth` at a time, in order. An empty group gives zeros.
  void add_group(Packs* room) {
    const Group& group = tile_.group;
    if (group.rows > kOuterDepth) totals_ = zeroed_totals(tile_.rows, tile_.columns);
    int done = 0;
    do {
      const int depth = std::min(group.rows - done, +kOuterDepth);
      is_last_ = done + depth == group.rows;
      add_rows(group.first_row + done, depth, room);
      done += depth;
    } while (!is_last_);
  }

  void add_rows(int first_row, int depth, Packs* lhs) const {
    const int steps = round_up(ceil_div(depth, kStepDepth<Isa>), Strip::kStepMultiple);
    Packs* const rhs = lhs + kOuterDepth;
    store_strips<Isa, kDtype>(problem_.rhs, {tile_.first_column, tile_.columns, first_row, depth},
                              steps, rhs);
    for (int row = 0; row < tile_.rows; row += kPanelColumns) {
      const int rows = std::min(tile_.rows - row, +kPanelColumns);
      store_strips<Isa, kDtype>(problem_.lhs, {tile_.first_row + row, rows, first_row, depth},
                                steps, lhs);
      const Strip strip(lhs, steps);
      for (int column = 0; column < tile_.columns; column += kPanelColumns) {
        if (row + rows < tile_.rows)
          request_strip(tile_.first_row + row + rows, first_row, depth, column);
        multiply(strip, rhs + column / kPanelColumns * steps, row, rows, column);
      }
    }
  }

  // The part of lhs's next strip that goes with one strip of rhs.
  void request_strip(int channel, int first_row, int depth, int column) const {
    const int end = std::min(depth * (column + kPanelColumns) / tile_.columns, depth);
    for (int row = depth * column / tile_.columns; row < end; ++row) {
      prefetch(address_in(problem_.lhs, first_row + row, channel), 0,
               kPanelColumns * bytes_of(kDtype));
    }
  }

  // Rows and columns are the result's, counted within the tile.
  void multiply(const Strip& strip, const Packs* rhs, int first_row, int rows, int column) const {
    const int columns = std::min(tile_.columns - column, +kPanelColumns);
    const int64_t width = problem_.rhs.width, size = bytes_of(problem_.out_dtype);
    const int64_t top = tile_.group.matrix_idx * problem_.lhs.width + tile_.first_row + first_row;
    const int64_t corner = top * width + tile_.first_column + column;
    StripSums sums[Strip::kMostChannels];
    for (int first = 0, taken; first < rows; first += taken) {
      taken = Strip::channels_of(rows - first);
      const int end = std::min(first + taken, rows);
      for (int row = first; is_last_ && row < end; ++row) {
        prefetch(problem_.out, (corner + row * width) * size, columns * size);
      }
      strip.multiply(first, taken, rhs, sums);
      for (int row = first; row < end; ++row) {
        const float* values = reinterpret_cast<const float*>(sums[row - first]);
        if (totals_.data) values = add_to(totals_[first_row + row] + column, sums[row - first]);
        if (!is_last_) continue;
        store_floats(problem_.out, problem_.out_dtype, corner + row * width, columns, values);
      }
    }
  }

  static MEGAMOE_INLINE const float* add_to(float* totals, const StripSums& sums) {
    MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
      store(totals + vector * kLanes, load<Floats>(totals + vector * kLanes) + sums[vector]);
    }
    return totals;
  }

  const RaggedOuter& problem_;
  const OuterTile tile_;
  Totals totals_ = {};  // Only for a long group.
  bool is_last_ = false;
};

}  // namespace
}  // namespace megamoe::cpu
