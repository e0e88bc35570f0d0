#include "cpu/matmul.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/arena.h"
#include "cpu/instruction_sets.h"

namespace megamoe::cpu {
namespace {

// A chunk's rows should still be in the cache when they are multiplied.
constexpr int64_t kChunkBytes = int64_t{4} << 20;
// But every chunk reads all the weights, so it has a tile's rows as far as they fit in this.
constexpr int64_t kMostChunkBytes = int64_t{256} << 20;

int64_t bytes_of_row(const MatmulProblem& problem) {
  return Arena::row_bytes(problem.w.depth) + (problem.update ? bytes_of_row(*problem.update) : 0);
}

int max_chunk_rows(const MatmulProblem& problem) {
  const int64_t row_bytes = bytes_of_row(problem);
  const int64_t wanted =
      std::max<int64_t>(kChunkBytes / row_bytes / kMaxTileRows, 1) * kMaxTileRows;
  return std::clamp<int64_t>(std::min(wanted, kMostChunkBytes / row_bytes), 1, problem.num_rows);
}

// The quickest products of bytes can neither negate -128 nor take NVFP4's short spans. The one in
// f32 can, and gives the same bits.
Dtype rows_dtype(const MatmulProblem& problem) {
  if (problem.x_dtype != Dtype::kS8) return problem.x_dtype;
  const size_t size = int64_t{problem.num_rows} * problem.w.depth;
  return problem.w.outer_scales || std::memchr(problem.x, 0x80, size) ? Dtype::kF32 : Dtype::kS8;
}

Product product_of(const MatmulProblem& problem, const InstructionSet& isa) {
  const Weights& w = problem.w;
  if (scales_apply_to_sums(w)) return product_of({w.dtype, rows_dtype(problem)}, isa);
  // Weights are rounded to bf16 only for rows that it holds exactly.
  const bool is_finer = problem.x_dtype == Dtype::kF32 || problem.x_dtype == Dtype::kF16;
  const Dtype values = is_finer ? Dtype::kF32 : Dtype::kBf16;
  return isa.steps->dequantizing(product_of({values, values}, isa), w.dtype, values);
}

std::vector<MatmulTile> tiles_of(const Weights& w, const std::vector<Group>& batches,
                                 int num_threads) {
  std::vector<MatmulTile> tiles;
  for (const Group& batch : batches) {
    const int first_row = batch.first_row - batches.front().first_row;
    const int width = tile_width(w, batch.rows, batches.size(), num_threads);
    for (int first = 0; first < w.columns; first += width) {
      tiles.push_back(
          {first_row, batch.rows, first, std::min(width, w.columns - first), batch.matrix_idx});
    }
  }
  return tiles;
}

// Cuts groups into batches of a tile's rows, and calls `body` with as many as fit in a chunk.
template <class Body>
void for_each_chunk(const std::vector<Group>& groups, int chunk_rows, Body body) {
  std::vector<Group> batches;
  int num_rows = 0;
  for (const Group& group : groups) {
    split_evenly(group.rows, std::min(chunk_rows, +kMaxTileRows), [&](int first, int rows) {
      if (num_rows + rows > chunk_rows) {
        body(batches, num_rows);
        batches.clear(), num_rows = 0;
      }
      batches.push_back({group.first_row + first, rows, group.matrix_idx});
      num_rows += rows;
    });
  }
  if (num_rows > 0) body(batches, num_rows);
}

}  // namespace

int64_t matmul_scratch_bytes(const MatmulProblem& problem) {
  product_of({problem.w.dtype, problem.x_dtype}, kPortable);
  return max_chunk_rows(problem) * bytes_of_row(problem) + 2 * Arena::kSlack;
}

void run_matmul(const MatmulProblem& problem, Scratch scratch, const InstructionSet& isa,
                const Threads& threads) {
  run_grouped_matmul(problem, {{0, problem.num_rows, 0}}, scratch, isa, threads);
}

void run_grouped_matmul(const MatmulProblem& problem, const std::vector<Group>& groups,
                        Scratch scratch, const InstructionSet& isa, const Threads& threads) {
  scratch.require_at_least(matmul_scratch_bytes(problem));
  const Product product = product_of(problem, isa);
  const Product of_update = problem.update ? product_of(*problem.update, isa) : Product{};
  const auto run_chunk = [&](const std::vector<Group>& batches, int num_rows) {
    Arena arena(scratch);
    const auto chunk_of = [&](const MatmulProblem& term, const Product& product) {
      const bool with_sums = term.w.zero_points && !product.dequantize;
      return MatmulChunk{&term, &product, batches.front().first_row,
                         arena.take_rows(product, num_rows, term.w.depth, with_sums)};
    };
    MatmulChunk chunk = chunk_of(problem, product), update;
    if (problem.update) chunk.update = &(update = chunk_of(*problem.update, of_update));
    const auto store_row = [&](int row) { isa.steps->store_row(chunk, row); };
    // Rows that meet only one tile are stored by its thread, and so stay in that core's cache.
    const bool is_narrow = problem.w.columns <= kScaleBlock;
    if (!is_narrow) for_each_row(threads, num_rows, problem.w.depth, store_row);
    const auto multiply = [&](MatmulTile tile, MatmulTile next) {
      for (int row = 0; is_narrow && row < tile.rows; ++row) store_row(tile.first_row + row);
      isa.steps->multiply_tile(chunk, tile, next);
    };
    for_each_tile(threads, tiles_of(problem.w, batches, threads.count), multiply);
  };
  for_each_chunk(groups, max_chunk_rows(problem), run_chunk);
}

}  // namespace megamoe::cpu
