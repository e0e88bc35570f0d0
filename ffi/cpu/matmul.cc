#include "cpu/matmul.h"

#include <algorithm>
#include <vector>

#include "cpu/arena.h"
#include "cpu/instruction_sets.h"

namespace megamoe::cpu {
namespace {

// A chunk's rows should still be in the cache when they are multiplied.
constexpr int64_t kChunkBytes = int64_t{4} << 20;
// But every chunk reads all the weights, so it has a tile's rows as far as they fit in this.
constexpr int64_t kMostChunkBytes = int64_t{256} << 20;

int max_chunk_rows(const MatmulProblem& problem) {
  const int64_t row_bytes = Arena::row_bytes(problem.w.depth);
  const int64_t wanted =
      std::max<int64_t>(kChunkBytes / row_bytes / kMaxTileRows, 1) * kMaxTileRows;
  return std::clamp<int64_t>(std::min(wanted, kMostChunkBytes / row_bytes), 1, problem.num_rows);
}

const Product& product_of(const MatmulProblem& problem, const InstructionSet& isa) {
  return product_of({problem.w.dtype, problem.x_dtype, problem.w.depth_first}, isa);
}

std::vector<MatmulTile> tiles_of(const Weights& w, int num_rows, int num_threads) {
  std::vector<MatmulTile> tiles;
  split_evenly(num_rows, kMaxTileRows, [&](int first_row, int rows) {
    const int width = tile_width(w, rows, ceil_div(num_rows, kMaxTileRows), num_threads);
    for (int first = 0; first < w.columns; first += width) {
      tiles.push_back({first_row, rows, first, std::min(width, w.columns - first)});
    }
  });
  return tiles;
}

}  // namespace

int64_t matmul_scratch_bytes(const MatmulProblem& problem) {
  product_of(problem, kPortable);
  return max_chunk_rows(problem) * Arena::row_bytes(problem.w.depth) + Arena::kSlack;
}

void run_matmul(const MatmulProblem& problem, Scratch scratch, const InstructionSet& isa,
                const Threads& threads) {
  scratch.require_at_least(matmul_scratch_bytes(problem));
  const Product& product = product_of(problem, isa);
  split_evenly(problem.num_rows, max_chunk_rows(problem), [&](int first_row, int num_rows) {
    const MatmulChunk chunk = {&problem, &product, first_row,
                               Arena(scratch).take_rows(product, num_rows, problem.w.depth)};
    for_each_row(threads, num_rows, problem.w.depth,
                 [&](int row) { isa.steps->store_row(chunk, row); });
    for_each_tile(
        threads, tiles_of(problem.w, num_rows, threads.count),
        [&](MatmulTile tile, MatmulTile next) { isa.steps->multiply_tile(chunk, tile, next); });
  });
}

}  // namespace megamoe::cpu
