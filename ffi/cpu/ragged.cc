// What the grouped products need besides the matmul: the weight gradient, and the gather of rows.
#include <algorithm>
#include <cstring>
#include <memory>

#include "cpu/ops.h"

namespace megamoe::cpu {
namespace {

// A weight gradient's tile transposes its part of lhs, which this many columns repay.
constexpr int kOuterColumns = 512;
// Its rows come in whole cache lines of lhs, and whole passes of the inner loop.
constexpr int kOuterRows = 96;
static_assert(kOuterRows <= kMaxTileRows && kOuterRows * kOuterColumns <= 2 * kMaxTileTotals);

// A rectangle of one group's weight gradient. That is a matmul whose depth is the group's rows: the
// channels of lhs play the rows, and rhs the weights.
struct OuterTile {
  Group group;
  int first_row, rows;
  int first_column, columns;
};

std::vector<OuterTile> tiles_of(const RaggedOuter& problem) {
  const int height = problem.lhs.width, width = problem.rhs.width;
  std::vector<OuterTile> tiles;
  for (const Group& group : groups_of(problem.groups)) {
    for (int column = 0; column < width; column += kOuterColumns) {
      for (int row = 0; row < height; row += kOuterRows) {
        tiles.push_back({group, row, std::min(kOuterRows, height - row), column,
                         std::min(kOuterColumns, width - column)});
      }
    }
  }
  return tiles;
}

// Some channels of a group's 128 rows from `row` on, as a depth-first matrix that starts there.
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

// Takes the group's rows 128 at a time, in order.
void multiply(const RaggedOuter& problem, const InstructionSet& isa, OuterTile tile,
              OuterTile next) {
  const auto rhs_block = [&](OuterTile tile, int row) {
    return block_of(problem, problem.rhs, tile.group, row, tile.first_column, tile.columns);
  };
  thread_local const auto blocks = std::make_unique<RowBlock<float>[]>(kOuterRows);
  const Routines& routines = isa.routines();
  const Rows rows = {&isa.product_for(problem.rhs.dtype, problem.lhs.dtype), blocks.get(),
                     tile.rows};
  const TileTotals totals = zeroed_totals(tile.rows, tile.columns);
  for (int row = 0; row < tile.group.rows; row += kScaleBlock) {
    routines.store_columns(
        block_of(problem, problem.lhs, tile.group, row, tile.first_row, tile.rows), rows);
    const bool is_last = row + kScaleBlock >= tile.group.rows;
    const Submatrix upcoming = is_last ? rhs_block(next, 0) : rhs_block(tile, row + kScaleBlock);
    routines.add_product(in_order(rows), rhs_block(tile, row), upcoming, totals);
  }
  const Output out = {problem.out, problem.out_dtype, problem.rhs.width};
  const int64_t first_row = tile.group.matrix_idx * problem.lhs.width + tile.first_row;
  routines.store_totals(totals, out, first_row, tile.first_column);
}

}  // namespace

int64_t scratch_bytes(const RaggedOuter& problem) {
  require(!problem.lhs.indices && !problem.rhs.indices, "it gathers no rows");
  require_widths(problem.lhs.width, problem.rhs.width);
  return 0;
}

void run(const RaggedOuter& problem, const Resources& resources) {
  for_each_tile(resources.threads, tiles_of(problem), [&](OuterTile tile, OuterTile next) {
    multiply(problem, resources.isa, tile, next);
  });
}

void run(const TakeRows& problem, const Resources& resources) {
  const int64_t bytes = problem.row_bytes;
  for_each_row(resources.threads, problem.num_indices, bytes, [&](int row) {
    const int source = std::clamp(problem.indices[row], 0, problem.num_rows - 1);
    std::memcpy(problem.out + row * bytes, problem.rows + source * bytes, bytes);
  });
}

}  // namespace megamoe::cpu
