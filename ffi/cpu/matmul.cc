// The matmul, grouped or not: rows are stored for their product, and multiplied tile by tile.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "cpu/ops.h"

namespace megamoe::cpu {
namespace {

// A chunk's rows should still be in the cache when they are multiplied.
constexpr int64_t kChunkBytes = int64_t{4} << 20;
// But every chunk reads all the weights, so it has a tile's rows as far as they fit in this.
constexpr int64_t kMostChunkBytes = int64_t{256} << 20;

constexpr int kMostTerms = 3;

// The products that are summed, for one layer.
std::vector<Factors> terms_of(const MatmulProblem& problem, int64_t layer) {
  const auto in_layer = [&](const Factors& factors) {
    return Factors{factors.x, matrix_at(factors.w, layer * problem.groups.count)};
  };
  std::vector<Factors> terms = {in_layer(problem)};
  if (problem.second) terms.push_back(in_layer(*problem.second));
  if (problem.update) terms.push_back(*problem.update);
  return terms;
}

int64_t bytes_of_row(const MatmulProblem& problem) {
  int64_t bytes = 0;
  for (const Factors& term : terms_of(problem, 0)) bytes += Arena::row_bytes(term.w.depth);
  return bytes;
}

int max_chunk_rows(const MatmulProblem& problem) {
  const int64_t row_bytes = bytes_of_row(problem);
  const int64_t wanted =
      std::max<int64_t>(kChunkBytes / row_bytes / kMaxTileRows, 1) * kMaxTileRows;
  const int64_t rows = std::min(wanted, kMostChunkBytes / row_bytes);
  return std::clamp<int64_t>(rows, 1, problem.groups.num_rows);
}

const Product& product_of(const Factors& factors, int64_t num_rows, const InstructionSet& isa) {
  const auto& [x, w] = factors;
  if (!scales_apply_to_sums(w)) {
    // Weights are rounded to bf16 only for rows that it holds exactly.
    const bool is_finer = x.dtype == Dtype::kF32 || x.dtype == Dtype::kF16;
    const Dtype values = is_finer ? Dtype::kF32 : Dtype::kBf16;
    return isa.product_for(values, values);
  }
  // The quickest products of bytes can neither negate -128 nor take NVFP4's short spans. The one in
  // f32 can, and gives the same bits.
  const int64_t size = (x.indices ? x.num_tokens : num_rows) * x.width;
  const bool needs_f32 =
      x.dtype == Dtype::kS8 && (w.outer_scales || std::memchr(x.values, 0x80, size));
  return isa.product_for(w.dtype, needs_f32 ? Dtype::kF32 : x.dtype);
}

class Matmul {
 public:
  Matmul(const MatmulProblem& problem, const Resources& resources)
      : problem_(problem), resources_(resources), routines_(resources.isa.routines()) {
    const int64_t layer = std::clamp(*problem.layer, 0, problem.num_layers - 1);
    for (const Factors& factors : terms_of(problem, layer)) {
      terms_.push_back({factors, product_of(factors, problem.groups.num_rows, resources.isa)});
    }
  }

  // How many fit in a thread's own scratch.
  int own_rows() const {
    int64_t bytes = 0;
    for (const Term& term : terms_) {
      bytes += int64_t{term.product.row_block_bytes} * ceil_div(term.w.depth, kScaleBlock);
    }
    return kOwnBytes / bytes;
  }

  // Each thread stores the rows of the batches that it meets.
  void run_on_own_rows(const std::vector<Group>& batches) const {
    const auto run = [&](Tile<Group> tile, Tile<Group> next, bool is_new_batch) {
      const Group& batch = *tile.batch;
      const Stored stored = place(own_scratch(), batch.first_row, batch.rows);
      for (int row = 0; is_new_batch && row < batch.rows; ++row) store_row(stored, row);
      multiply(stored, tile, next);
    };
    for_each_tile(resources_.threads, tiles_for(batches), run);
  }

  // All threads share the rows, which fit in the call's scratch.
  void run_chunk(const std::vector<Group>& batches, int num_rows) const {
    const Stored stored = place(resources_.scratch, batches.front().first_row, num_rows);
    const Threads& threads = resources_.threads;
    for_each_row(threads, num_rows, problem_.w.depth, [&](int row) { store_row(stored, row); });
    for_each_tile(threads, tiles_for(batches),
                  [&](Tile<Group> tile, Tile<Group> next, bool) { multiply(stored, tile, next); });
  }

 private:
  struct Term : Factors {
    const Product& product;
  };

  // Consecutive rows of each term.
  struct Stored {
    int first_row;
    Rows terms[kMostTerms];
  };

  std::vector<Tile<Group>> tiles_for(const std::vector<Group>& batches) const {
    return tiles_of(batches, resources_.threads.count, [&](const Group&) { return problem_.w; });
  }

  Stored place(Scratch scratch, int first_row, int num_rows) const {
    Arena arena(scratch);
    Stored stored = {first_row};
    for (int idx = 0; const Term& term : terms_) {
      const bool with_sums = term.w.zero_points && scales_apply_to_sums(term.w);
      stored.terms[idx++] = arena.take_rows(term.product, num_rows, term.w.depth, with_sums);
    }
    return stored;
  }

  void store_row(const Stored& stored, int row) const {
    constexpr int kStart = 4096;  // Of a row, after which the hardware follows it.
    const int ahead = std::min(stored.first_row + row + 2, problem_.groups.num_rows - 1);
    for (int idx = 0; const Term& term : terms_) {
      prefetch(address_in(term.x, ahead, 0), 0,
               std::min(term.x.width * bytes_of(term.x.dtype), kStart));
      routines_.store_row(term.x, stored.first_row + row, stored.terms[idx++], row, 0, {});
    }
  }

  void multiply(const Stored& stored, Tile<Group> tile, Tile<Group> next) const {
    const Group& batch = *tile.batch;
    int32_t indices[kMaxTileRows];
    std::iota(indices, indices + batch.rows, batch.first_row - stored.first_row);
    if (problem_.y.dtype == Dtype::kS32) {
      return multiply_to_integers({stored.terms[0], indices, batch.rows}, tile, next);
    }
    const TileTotals totals = zeroed_totals(batch.rows, tile.columns);
    for (int idx = 0, count = terms_.size(); idx < count; ++idx) {
      const Submatrix upcoming =
          idx + 1 < count ? tile.weights_in(terms_[idx + 1].w) : next.weights_in(terms_[0].w);
      add_term(terms_[idx], {stored.terms[idx], indices, batch.rows},
               tile.weights_in(terms_[idx].w), {upcoming}, totals);
    }
    if (problem_.addend) {
      const int64_t first = batch.first_row * problem_.addend_stride + tile.first_column;
      routines_.add_terms(problem_.addend + first, problem_.addend_stride, totals);
    }
    if (problem_.through.up) {
      return routines_.differentiate(problem_.through, totals, problem_.y, problem_.groups.num_rows,
                                     batch.first_row, tile.first_column);
    }
    routines_.store_totals(totals, problem_.y, batch.first_row, tile.first_column);
  }

  // An outer scale multiplies all the totals, so a later term that has one needs its own.
  void add_term(const Term& term, const ChosenRows& rows, const Submatrix& weights,
                const Upcoming& upcoming, const TileTotals& totals) const {
    if (!term.w.outer_scales || &term == &terms_.front()) {
      return routines_.add_product(rows, weights, upcoming, totals);
    }
    const TileTotals own = zeroed_totals(totals.rows, totals.columns, 1);
    routines_.add_product(rows, weights, upcoming, own);
    routines_.add_terms(own.data, own.stride, totals);
  }

  // Exactly: the depth is taken in slices whose totals, of 8-bit integers, cannot exceed 2^24.
  void multiply_to_integers(const ChosenRows& rows, Tile<Group> tile, Tile<Group> next) const {
    constexpr int kSliceDepth = 1024;
    const Weights& w = terms_.front().w;
    const auto slice = [&](Tile<Group> tile, int depth) {
      const auto [matrix, area] = tile.weights_in(w);
      return Submatrix{matrix, area.part(tile.first_column, tile.columns, depth, kSliceDepth)};
    };
    for (int depth = 0; depth < w.depth; depth += kSliceDepth) {
      const bool is_last = depth + kSliceDepth >= w.depth;
      const TileTotals totals = zeroed_totals(rows.count, tile.columns);
      routines_.add_product(rows, slice(tile, depth),
                            {is_last ? slice(next, 0) : slice(tile, depth + kSliceDepth)}, totals);
      uint32_t* y = static_cast<uint32_t*>(problem_.y.values) +
                    int64_t{tile.batch->first_row} * w.columns + tile.first_column;
      for (int row = 0; row < rows.count; ++row, y += w.columns) {
        if (depth == 0) std::fill_n(y, tile.columns, 0);
        for (int column = 0; column < tile.columns; ++column) {
          y[column] += int32_t(totals[row][column]);
        }
      }
    }
  }

  const MatmulProblem& problem_;
  const Resources& resources_;
  const Routines& routines_;
  std::vector<Term> terms_;
};

std::vector<Group> batches_of(const std::vector<Group>& groups, int most_rows) {
  std::vector<Group> batches;
  for (const Group& group : groups) {
    split_evenly(group.rows, std::min(most_rows, +kMaxTileRows), [&](int first, int rows) {
      batches.push_back({group.first_row + first, rows, group.matrix_idx});
    });
  }
  return batches;
}

// A chunk has as many batches as fit.
void run_in_chunks(const Matmul& matmul, const std::vector<Group>& groups, int chunk_rows) {
  std::vector<Group> chunk;
  int num_rows = 0;
  for (const Group& batch : batches_of(groups, chunk_rows)) {
    if (num_rows + batch.rows > chunk_rows) {
      matmul.run_chunk(chunk, num_rows);
      chunk.clear(), num_rows = 0;
    }
    chunk.push_back(batch);
    num_rows += batch.rows;
  }
  if (num_rows > 0) matmul.run_chunk(chunk, num_rows);
}

// In every result.
void zero_rows_from(int first_row, const MatmulProblem& problem, const Threads& threads) {
  const int64_t num_rows = problem.groups.num_rows, width = problem.y.width;
  const int64_t bytes = width * bytes_of(problem.y.dtype);
  const ActivationGradient& through = problem.through;
  for_each_row(threads, num_rows - first_row, width, [&](int idx) {
    const int row = first_row + idx;
    for (void* result : {problem.y.values, through.dgate, through.intermediate}) {
      if (result) std::memset(static_cast<uint8_t*>(result) + row * bytes, 0, bytes);
    }
    for (int part = 0; through.dweights && part * kScaleBlock < width; ++part) {
      through.dweights[part * num_rows + row] = 0;
    }
  });
}

}  // namespace

int64_t scratch_bytes(const MatmulProblem& problem) {
  const Weights& w = problem.w;
  if (bits_of(w.dtype) == 4) {
    const int last_axis = w.depth_first ? w.columns : w.depth;
    require(last_axis % 2 == 0, "it needs an even last axis in 4-bit weights, got ", last_axis);
    require(!w.zero_points || w.column_blocks() % 2 == 0 || w.groups() % 2 == 0,
            "it needs an even number of 4-bit zero points in each matrix");
  }
  kPortable.product_for(w.dtype, problem.x.dtype);
  return max_chunk_rows(problem) * bytes_of_row(problem) + kMostTerms * Arena::kSlack;
}

void run(const MatmulProblem& problem, const Resources& resources) {
  // A matrix of one tile is so quickly read that shorter batches cost little.
  constexpr int kShortBatch = 32;
  const int wanted = problem.w.columns <= kScaleBlock ? kShortBatch : kMaxTileRows;
  const std::vector<Group> groups = groups_of(problem.groups);
  const Matmul matmul(problem, resources);
  if (matmul.own_rows() >= std::min(wanted, problem.groups.num_rows)) {
    matmul.run_on_own_rows(batches_of(groups, matmul.own_rows()));
  } else {
    run_in_chunks(matmul, groups, max_chunk_rows(problem));
  }
  zero_rows_from(groups.back().first_row + groups.back().rows, problem, resources.threads);
}

}  // namespace megamoe::cpu
