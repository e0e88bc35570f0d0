// The arithmetic of the matmul, written once for all formats and instruction sets.
#pragma once

#include "cpu/vector/projection.h"
#include "cpu/vector/rows.h"
#include "cpu/work.h"

namespace megamoe::cpu {
namespace {

void store_row(const MatmulChunk& chunk, int row) {
  const MatmulProblem& problem = *chunk.problem;
  const int depth = problem.w.depth, num_blocks = ceil_div(depth, kScaleBlock);
  const int64_t x_row = chunk.first_row + row;
  for (int block_idx = 0; block_idx < num_blocks; ++block_idx) {
    const int first = block_idx * kScaleBlock;
    const Block block(problem.x, problem.x_dtype, x_row * depth + first, depth - first);
    const float scale =
        problem.x_scales ? problem.x_scales[x_row * num_blocks + block_idx] : problem.x_scale;
    block.store_in(chunk.rows, *chunk.product, block_idx, row, scale);
  }
  if (chunk.update) store_row(*chunk.update, row);
}

Submatrix weights_of(const Weights& w, MatmulTile tile) {
  return {matrix_at(w, tile.matrix_idx), {tile.first_column, tile.columns, 0, w.depth}};
}

void multiply_to_floats(const MatmulChunk& chunk, const ChosenRows& rows, MatmulTile tile,
                        MatmulTile next) {
  const MatmulProblem& problem = *chunk.problem;
  const Totals totals = project(*chunk.product, rows, weights_of(problem.w, tile),
                                weights_of(problem.w, next), totals_of_this_thread());
  if (const MatmulChunk* update = chunk.update) {
    add_product(*update->product, {update->rows, rows.indices, rows.count},
                weights_of(problem.update->w, tile), weights_of(problem.update->w, next), totals);
  }
  const int64_t first_row = chunk.first_row + tile.first_row;
  if (problem.addend) {
    const float* terms = problem.addend + first_row * problem.addend_stride + tile.first_column;
    add_terms(totals, tile.rows, tile.columns, terms, problem.addend_stride);
  }
  for (int row = 0; row < tile.rows; ++row) {
    const int64_t first = (first_row + row) * problem.w.columns + tile.first_column;
    store_floats(problem.y, problem.y_dtype, first, tile.columns, totals[row]);
  }
}

// Exactly: the depth is taken in slices whose totals, of 8-bit integers, cannot exceed 2^24.
void multiply_to_integers(const MatmulChunk& chunk, const ChosenRows& rows, MatmulTile tile,
                          MatmulTile next) {
  constexpr int kSliceDepth = 1024;
  const MatmulProblem& problem = *chunk.problem;
  const Weights& w = problem.w;
  const auto slice = [&](MatmulTile tile, int depth) {
    const auto [matrix, area] = weights_of(w, tile);
    return Submatrix{matrix, area.part(tile.first_column, tile.columns, depth, kSliceDepth)};
  };
  for (int depth = 0; depth < w.depth; depth += kSliceDepth) {
    const bool is_last = depth + kSliceDepth >= w.depth;
    const Totals totals = project(*chunk.product, rows, slice(tile, depth),
                                  is_last ? slice(next, 0) : slice(tile, depth + kSliceDepth),
                                  totals_of_this_thread());
    uint32_t* y = static_cast<uint32_t*>(problem.y) +
                  int64_t{chunk.first_row + tile.first_row} * w.columns + tile.first_column;
    for (int row = 0; row < tile.rows; ++row, y += w.columns) {
      if (depth == 0) std::fill_n(y, tile.columns, 0);
      for (int column = 0; column < tile.columns; ++column)
        y[column] += int32_t(totals[row][column]);
    }
  }
}

void multiply_tile(const MatmulChunk& chunk, MatmulTile tile, MatmulTile next) {
  int32_t indices[kMaxTileRows];
  for (int row = 0; row < tile.rows; ++row) indices[row] = tile.first_row + row;
  const auto multiply =
      chunk.problem->y_dtype == Dtype::kS32 ? multiply_to_integers : multiply_to_floats;
  multiply(chunk, {chunk.rows, indices, tile.rows}, tile, next);
}

}  // namespace
}  // namespace megamoe::cpu
