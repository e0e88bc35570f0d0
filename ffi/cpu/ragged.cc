#include "cpu/ragged.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/instruction_sets.h"
#include "cpu/matmul.h"

namespace megamoe::cpu {
namespace {

// A weight gradient's tile transposes its part of lhs, which this many columns repay.
constexpr int kOuterColumns = 512;
// Its rows come in whole cache lines of lhs, and whole passes of the inner loop.
constexpr int kOuterRows = 96;
static_assert(kOuterRows <= kMaxTileRows && kOuterRows * kOuterColumns <= 2 * kMaxTileTotals);

void require_widths(int first, int second) {
  require(first <= kMaxMatmulWidth && second <= kMaxMatmulWidth, "it takes widths up to ",
          kMaxMatmulWidth, ", got ", first, " and ", second);
}

// Whatever the sizes, these lie inside the rows.
std::vector<Group> groups_of(const Groups& sized) {
  std::vector<Group> groups;
  for (int idx = 0, first_row = 0; idx < sized.count; ++idx) {
    const int rows = std::clamp(sized.sizes[idx], 0, sized.num_rows - first_row);
    groups.push_back({first_row, rows, idx});
    first_row += rows;
  }
  return groups;
}

MatmulProblem update_of(const UpdatedDot& problem) {
  return {.x = problem.low.values,
          .x_dtype = problem.low.dtype,
          .w = problem.factors,
          .x_scale = problem.scale};
}

MatmulProblem as_matmul(const RaggedDot& problem, const MatmulProblem& update) {
  return {.num_rows = problem.groups.num_rows,
          .x = problem.lhs.values,
          .x_dtype = problem.lhs.dtype,
          .x_scales = problem.lhs.scales,
          .w = problem.transpose_rhs ? problem.rhs : transposed(problem.rhs),
          .y = problem.out,
          .y_dtype = problem.out_dtype,
          .update = update.w.depth > 0 ? &update : nullptr};
}

void zero_rows_from(int first_row, const RaggedDot& problem, const Threads& threads) {
  const int64_t bytes = int64_t{problem.out_width()} * bytes_of(problem.out_dtype);
  uint8_t* start = static_cast<uint8_t*>(problem.out) + first_row * bytes;
  for_each_row(threads, problem.groups.num_rows - first_row, problem.out_width(),
               [&](int row) { std::memset(start + row * bytes, 0, bytes); });
}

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

}  // namespace

int64_t ragged_dot_scratch_bytes(const UpdatedDot& problem) {
  const Weights& rhs = problem.rhs;
  require_widths(rhs.columns, rhs.depth);
  require_widths(problem.out_width(), problem.low.width);
  require(bits_of(rhs.dtype) > 4 || rhs.depth % 2 == 0,
          "it needs an even last axis in 4-bit weights, got ", rhs.depth);
  require(!rhs.zero_points || bits_of(rhs.dtype) > 4 || rhs.columns % 2 * rhs.groups() % 2 == 0,
          "it needs an even number of 4-bit zero points in each matrix");
  return matmul_scratch_bytes(as_matmul(problem, update_of(problem)));
}

int64_t ragged_outer_scratch_bytes(const RaggedOuter& problem) {
  require_widths(problem.lhs.width, problem.rhs.width);
  return 0;
}

void run_take_rows(const TakeRows& problem, Scratch, const InstructionSet&,
                   const Threads& threads) {
  const int64_t bytes = problem.row_bytes;
  for_each_row(threads, problem.num_indices, bytes, [&](int row) {
    const int source = std::clamp(problem.indices[row], 0, problem.num_rows - 1);
    std::memcpy(problem.out + row * bytes, problem.rows + source * bytes, bytes);
  });
}

void run_ragged_dot(const UpdatedDot& problem, Scratch scratch, const InstructionSet& isa,
                    const Threads& threads) {
  scratch.require_at_least(ragged_dot_scratch_bytes(problem));
  const int64_t layer = std::clamp(*problem.layer, 0, problem.num_layers - 1);
  const std::vector<Group> groups = groups_of(problem.groups);
  const MatmulProblem update = update_of(problem);
  MatmulProblem matmul = as_matmul(problem, update);
  matmul.w = matrix_at(matmul.w, layer * problem.groups.count);
  run_grouped_matmul(matmul, groups, scratch, isa, threads);
  zero_rows_from(groups.back().first_row + groups.back().rows, problem, threads);
}

void run_ragged_outer(const RaggedOuter& problem, Scratch scratch, const InstructionSet& isa,
                      const Threads& threads) {
  scratch.require_at_least(ragged_outer_scratch_bytes(problem));
  const Product& product = product_of({problem.rhs.dtype, problem.lhs.dtype}, isa);
  for_each_tile(threads, tiles_of(problem), [&](OuterTile tile, OuterTile next) {
    isa.steps->outer_tile(problem, product, tile, next);
  });
}

}  // namespace megamoe::cpu
