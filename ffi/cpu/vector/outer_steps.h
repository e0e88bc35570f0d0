// The arithmetic of the weight gradient, written once for all dtypes and instruction sets.
//
// It is a matmul whose depth is a group's rows: the channels of lhs play the rows, and rhs the
// weights. A tile takes them 128 rows at a time, in order.
#pragma once

#include "cpu/vector/projection.h"
#include "cpu/work.h"

namespace megamoe::cpu {
namespace {

// A tile's share of an operand in one block of rows, as a depth-first matrix that starts there.
Submatrix block_of(const RaggedOuter& problem, const RaggedRows& operand, const Group& group,
                   int row, int first_channel, int channels) {
  const int64_t first_row = group.first_row + row;
  const Weights matrix = {.codes = static_cast<const uint8_t*>(operand.values) +
                                   first_row * operand.width * bytes_of(operand.dtype),
                          .dtype = operand.dtype,
                          .columns = operand.width,
                          .depth = int(problem.groups.num_rows - first_row),
                          .depth_first = true};
  return {matrix, {first_channel, channels, 0, std::min(group.rows - row, +kScaleBlock)}};
}

Submatrix lhs_block(const RaggedOuter& problem, OuterTile tile, int row) {
  return block_of(problem, problem.lhs, tile.group, row, tile.first_row, tile.rows);
}

Submatrix rhs_block(const RaggedOuter& problem, OuterTile tile, int row) {
  return block_of(problem, problem.rhs, tile.group, row, tile.first_column, tile.columns);
}

// One vector of channels from each row of a block, with a row to a lane.
class TransposedChannels {
 public:
  TransposedChannels(const Weights& matrix, const Area& area) : num_rows_(area.depth) {
    Prefetcher idle;
    for (int row = 0; row < num_rows_; row += kPanelColumns) {
      const Window window =
          codes_in(matrix, area.part(area.first_column, area.columns, row, kPanelColumns));
      pack_one_vector(window, packs_[row / kPanelColumns], idle);
    }
  }

  // Rows past the block's last become zero, whatever they hold.
  template <Dtype kDtype>
  MEGAMOE_INLINE void read(int channel, float* values) const {
    for (int row = 0; row < kScaleBlock; row += kLanes) {
      Floats found = {};
      if (row < num_rows_) {
        found =
            unpacked<kDtype>(packs_[row / kPanelColumns], channel, row / kLanes % kPanelVectors);
        found = load<Ints>(consecutive_ + row) < num_rows_ ? found : Floats{};
      }
      store(values + row, found);
    }
  }

 private:
  const int num_rows_;
  const int32_t* const consecutive_ = consecutive_rows();
  Packs packs_[kScaleBlock / kPanelColumns][kLanes];
};

// Stores each column of `block` as a row.
template <Dtype kDtype>
MEGAMOE_OUTLINE void store_columns(const Product& product, const Submatrix& block,
                                   const Rows& rows) {
  constexpr int kChannels = kVectorBytes / bytes_of(kDtype);
  const Area& whole = block.area;
  for (int first = 0; first < whole.columns; first += kChannels) {
    const Area area = whole.part(whole.first_column + first, kChannels, 0, whole.depth);
    const TransposedChannels channels(block.matrix, area);
    for (int channel = 0; channel < area.columns; ++channel) {
      alignas(Floats) float values[kScaleBlock];
      channels.read<kDtype>(channel, values);
      product.store_block(rows, 0, first + channel, values, 1.0f);
    }
  }
}

void outer_tile(const RaggedOuter& problem, const Product& product, OuterTile tile,
                OuterTile next) {
  const Dtype dtype = problem.lhs.dtype;
  const auto store_lhs = dtype == Dtype::kBf16  ? store_columns<Dtype::kBf16>
                         : dtype == Dtype::kF16 ? store_columns<Dtype::kF16>
                                                : store_columns<Dtype::kF32>;
  const ChosenRows rows = {{row_blocks_of_this_thread(), tile.rows}, consecutive_rows(), tile.rows};
  const Totals totals = zeros_in(totals_of_this_thread(), tile.rows, tile.columns);
  for (int row = 0; row < tile.group.rows; row += kScaleBlock) {
    const Submatrix rhs = rhs_block(problem, tile, row);
    store_lhs(product, lhs_block(problem, tile, row), rows.all);

    const bool is_last = row + kScaleBlock >= tile.group.rows;
    const Submatrix upcoming =
        is_last ? rhs_block(problem, next, 0) : rhs_block(problem, tile, row + kScaleBlock);
    Projector(product, rows, rhs, totals).add_slab(rhs.area, {upcoming.matrix, upcoming.area});
  }
  const int64_t first_row = tile.group.matrix_idx * problem.lhs.width + tile.first_row;
  for (int row = 0; row < tile.rows; ++row) {
    const int64_t first = (first_row + row) * problem.rhs.width + tile.first_column;
    store_floats(problem.out, problem.out_dtype, first, tile.columns, totals[row]);
  }
}

}  // namespace
}  // namespace megamoe::cpu
