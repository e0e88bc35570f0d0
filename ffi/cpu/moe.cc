// The expert layer: tokens are taken a chunk at a time, through four parallel loops.
#include <algorithm>
#include <cstring>
#include <utility>

#include "cpu/ops.h"

namespace megamoe::cpu {
namespace {

// A chunk decodes each expert's weights once, so it should bring this many rows to each...
constexpr int kWantedRowsPerExpert = 128;
// ...as far as the scratch stays between these sizes.
constexpr int64_t kLeastChunkBytes = int64_t{8} << 20, kMostChunkBytes = int64_t{256} << 20;

int slots_per_token(const MoeShape& shape) { return shape.top_k + shape.num_shared; }

int64_t result_bytes(const MoeProblem& problem) {
  return int64_t{problem.shape.hidden} * bytes_of(problem.arithmetic.results());
}

// A thread keeps a batch's low rows for gate and up. Beyond this, grouped products are quicker too.
constexpr int kMaxRank = 256;
constexpr int kLowFloats = kMaxTileRows * kMaxRank;
static_assert(2 * kLowFloats * sizeof(float) <= kOwnBytes);

// Adapters need a copy of each row's values.
int64_t copy_bytes(const MoeProblem& problem, int width) {
  return problem.has_adapters() ? width * bytes_of(problem.backward_dtype) + Arena::kSlack : 0;
}

// The most that `Chunk` takes for each token. At worst, each of its slots is a batch.
int64_t token_bytes(const MoeProblem& problem) {
  const MoeShape& shape = problem.shape;
  const int64_t slot_bytes = 3 * sizeof(int32_t) + result_bytes(problem) + Arena::kSlack;
  const int64_t routed_bytes =
      Arena::row_bytes(shape.intermediate) + copy_bytes(problem, shape.intermediate);
  return Arena::row_bytes(shape.hidden) + copy_bytes(problem, shape.hidden) +
         slots_per_token(shape) * slot_bytes + shape.top_k * routed_bytes +
         shape.num_shared * Arena::row_bytes(shape.shared_intermediate);
}

int max_chunk_tokens(const MoeProblem& problem) {
  const MoeShape& shape = problem.shape;
  const int64_t each = token_bytes(problem);
  const int64_t wanted = ceil_div(kWantedRowsPerExpert * shape.num_experts, shape.top_k);
  const int64_t bytes = std::clamp(wanted * each, kLeastChunkBytes, kMostChunkBytes);
  return std::clamp<int64_t>(bytes / each, 1, shape.num_tokens);
}

enum Matrix { kGate, kUp, kDown };

// Its matrix is an expert, counted over all layers.
struct Batch : Group {
  const ExpertStack* stack;
  Rows intermediate;
  Output intermediate_copy = {};  // Its values, for an adapter.

  const Projection& operator[](Matrix matrix) const {
    return matrix == kGate ? stack->gate : matrix == kUp ? stack->up : stack->down;
  }
};

// As `for_each_tile` gives them.
struct Turn {
  Tile<Batch> tile, next;
  bool is_new_batch;
};

// A run of tokens that fits in the scratch. A row is one token's visit to one expert.
class Chunk {
 public:
  // Besides those of the batches.
  static constexpr int kArrays = 5;

  Chunk(const MoeProblem& problem, const Resources& resources, int first_token, int num_tokens)
      : problem_(problem),
        shape_(problem.shape),
        routines_(resources.isa.routines()),
        arena_(resources.scratch),
        first_token_(first_token) {
    const Arithmetic& arithmetic = problem.arithmetic;
    const Product& product = resources.isa.product_for(arithmetic.weights, arithmetic.rows);
    const int64_t num_slots = int64_t{num_tokens} * slots_per_token(shape_);
    const bool with_sums = problem.routed.up.zero_points || problem.shared.up.zero_points;
    row_of_slot_ = arena_.take<int32_t>(num_slots);
    slot_of_row_ = arena_.take<int32_t>(num_slots);
    token_of_row_ = arena_.take<int32_t>(num_slots);
    tokens_ = arena_.take_rows(product, num_tokens, shape_.hidden, with_sums);
    if (problem.routed.gate.adapter.rank || problem.routed.up.adapter.rank) {
      tokens_copy_ = take_copy(num_tokens, shape_.hidden);
    }
    results_ = {arena_.take<uint8_t>(num_slots * result_bytes(problem)), arithmetic.results(),
                shape_.hidden};
    sort_slots();
  }

  void run(const Threads& threads) const {
    const auto tiles = [&](Matrix matrix) {
      return tiles_of(batches_, threads.count, [=](const Batch& batch) { return batch[matrix]; });
    };
    for_each_row(threads, tokens_.count, shape_.hidden, [&](int idx) { store_token(idx); });
    for_each_tile(threads, tiles(kUp), [&](auto... turn) { gate_and_up({turn...}); });
    for_each_tile(threads, tiles(kDown), [&](auto... turn) { down({turn...}); });
    for_each_row(threads, tokens_.count, shape_.hidden, [&](int idx) { combine_token(idx); });
  }

 private:
  // Shared experts are numbered after the routed ones. A skipped slot has expert -1.
  int expert_of(int64_t token_idx, int slot_idx) const {
    if (slot_idx >= shape_.top_k) {
      const bool used = !problem_.use_shared || problem_.use_shared[token_idx];
      return used ? shape_.num_experts + slot_idx - shape_.top_k : -1;
    }
    const int32_t id = problem_.ids[token_idx * shape_.top_k + slot_idx];
    return 0 <= id && id < shape_.num_experts ? id : -1;
  }

  void sort_slots() {
    const int per_token = slots_per_token(shape_), num_slots = tokens_.count * per_token;
    std::vector<int> cursors(shape_.num_experts + shape_.num_shared);
    for (int slot = 0; slot < num_slots; ++slot) {
      const int expert = expert_of(first_token_ + slot / per_token, slot % per_token);
      row_of_slot_[slot] = expert;  // Until the rows are known.
      if (expert >= 0) ++cursors[expert];
    }
    for (int expert = 0, first_row = 0; expert < std::ssize(cursors); ++expert) {
      add_batches(expert, first_row, cursors[expert]);
      first_row += std::exchange(cursors[expert], first_row);
    }
    for (int slot = 0; slot < num_slots; ++slot) {
      if (row_of_slot_[slot] < 0) continue;
      row_of_slot_[slot] = cursors[row_of_slot_[slot]]++;
      slot_of_row_[row_of_slot_[slot]] = slot % per_token;
      token_of_row_[row_of_slot_[slot]] = slot / per_token;
    }
  }

  void add_batches(int expert, int first_row, int num_rows) {
    const bool is_shared = expert >= shape_.num_experts;
    const ExpertStack& stack = is_shared ? problem_.shared : problem_.routed;
    const int64_t layer = std::clamp(*problem_.layer, 0, stack.num_layers - 1);
    const int64_t index = layer * stack.num_experts + expert - (is_shared ? shape_.num_experts : 0);
    split_evenly(num_rows, kMaxTileRows, [&](int first, int size) {
      const Rows intermediate =
          arena_.take_rows(*tokens_.product, size, stack.intermediate, stack.down.zero_points);
      Batch batch = {{first_row + first, size, index}, &stack, intermediate};
      if (stack.down.adapter.rank) batch.intermediate_copy = take_copy(size, stack.intermediate);
      batches_.push_back(batch);
    });
  }

  Output take_copy(int64_t rows, int width) {
    const Dtype dtype = problem_.backward_dtype;
    return {arena_.take<uint8_t>(rows * width * bytes_of(dtype)), dtype, width};
  }

  void store_token(int token_idx) const {
    const Input x = {{problem_.x, problem_.x_dtype, problem_.x_scales, shape_.hidden},
                     problem_.arithmetic.rows};
    routines_.store_row(x, first_token_ + token_idx, tokens_, token_idx, 0, tokens_copy_);
  }

  // Of the batch's expert: all of `a`, or `b` from a column on.
  Factor factor_of(const Batch& batch, const Adapter& adapter, const void* stack, Dtype dtype,
                   int width, int first_column = 0) const {
    const int64_t index = batch.matrix_idx % (adapter.has_layers ? INT32_MAX : shape_.num_experts);
    const int64_t first = (index * width + first_column) * adapter.rank;
    return {static_cast<const uint8_t*>(stack) + first * bytes_of(dtype), dtype,
            problem_.backward_dtype, adapter.rank};
  }

  // The values of the batch's rows, as an adapter of this matrix takes them.
  RaggedRows copied_rows(const Batch& batch, Matrix matrix) const {
    const Output copy = matrix == kDown ? batch.intermediate_copy : tokens_copy_;
    const int32_t* indices = matrix == kDown ? nullptr : token_of_row_ + batch.first_row;
    return {copy.values, copy.dtype, nullptr, copy.width, indices, tokens_.count};
  }

  static Submatrix weights_of(Matrix matrix, Tile<Batch> tile) {
    return tile.weights_in((*tile.batch)[matrix]);
  }

  // An adapter comes after its matrix, so that its factors have been fetched meanwhile.
  TileTotals project(const ChosenRows& rows, Matrix matrix, const Turn& turn,
                     Upcoming upcoming) const {
    const Tile<Batch> tile = turn.tile;
    const Batch& batch = *tile.batch;
    const Projection& projection = batch[matrix];
    const Adapter& adapter = projection.adapter;
    const Factor a = factor_of(batch, adapter, adapter.a, adapter.a_dtype, projection.depth);
    const Factor b = factor_of(batch, adapter, adapter.b, adapter.b_dtype, projection.columns,
                               tile.first_column);
    upcoming.factors[0] = b.bytes(tile.columns);
    if (turn.is_new_batch) upcoming.factors[1] = a.bytes(projection.depth);

    const int place = matrix == kGate;
    const TileTotals totals = zeroed_totals(rows.count, tile.columns, place);
    routines_.add_product(rows, weights_of(matrix, tile), upcoming, totals);
    if (adapter.rank) {
      const Totals low = {reinterpret_cast<float*>(own_scratch().data) + place * kLowFloats,
                          adapter.rank};
      if (turn.is_new_batch) {
        routines_.multiply_first_factor(copied_rows(batch, matrix), batch.rows, a, low);
      }
      routines_.add_second_factor(low, b, problem_.adapter_scale, totals);
    }
    if (projection.bias) {
      const int64_t first = batch.matrix_idx * projection.columns + tile.first_column;
      routines_.add_terms(projection.bias + first, 0, totals);
    }
    return totals;
  }

  void gate_and_up(const Turn& turn) const {
    const Tile<Batch> tile = turn.tile;
    const Batch& batch = *tile.batch;
    const ChosenRows rows = {tokens_, token_of_row_ + batch.first_row, batch.rows};
    const bool is_gated = problem_.activation.is_gated();
    const Submatrix next = weights_of(kUp, turn.next);
    const TileTotals up = project(rows, kUp, turn, {is_gated ? weights_of(kGate, tile) : next});
    const TileTotals gate = is_gated ? project(rows, kGate, turn, {next}) : up;
    keep(gate, batch.stack->kept.gate, tile);
    keep(up, batch.stack->kept.up, tile);
    routines_.activate(problem_.activation, gate, up);
    for (int row = 0; row < batch.rows; ++row) {
      const Input values = {{up[row], Dtype::kF32, nullptr, tile.columns},
                            problem_.arithmetic.rows};
      routines_.store_row(values, 0, batch.intermediate, row, tile.first_column / kScaleBlock,
                          batch.intermediate_copy);
    }
  }

  void keep(const TileTotals& totals, void* target, Tile<Batch> tile) const {
    if (!target) return;
    const ExpertStack& stack = *tile.batch->stack;
    const bool is_shared = &stack == &problem_.shared;
    const int slots = is_shared ? shape_.num_shared : shape_.top_k;
    for (int idx = 0, row = tile.batch->first_row; idx < totals.rows; ++idx, ++row) {
      const int64_t token = first_token_ + token_of_row_[row];
      const int slot_idx = slot_of_row_[row] - (is_shared ? shape_.top_k : 0);
      const int kept_row = stack.kept.rows[token * slots + slot_idx];
      if (kept_row < 0 || kept_row >= stack.kept.capacity) continue;
      routines_.store_totals({{totals[idx], totals.stride}, 1, totals.columns},
                             {target, problem_.backward_dtype, stack.intermediate}, kept_row,
                             tile.first_column);
    }
  }

  void down(const Turn& turn) const {
    const Tile<Batch> tile = turn.tile;
    const Upcoming upcoming = {weights_of(kDown, turn.next)};
    const TileTotals totals = project(in_order(tile.batch->intermediate), kDown, turn, upcoming);
    routines_.store_totals(totals, results_, tile.batch->first_row, tile.first_column);
  }

  float weight_of(int64_t token, int slot_idx) const {
    if (slot_idx < shape_.top_k) return problem_.weights[token * shape_.top_k + slot_idx];
    const float* shared = problem_.shared_weights;
    return shared ? shared[token * shape_.num_shared + slot_idx - shape_.top_k] : 1.0f;
  }

  void combine_token(int token_idx) const {
    const int token = first_token_ + token_idx, num_slots = slots_per_token(shape_);
    WeightedRow terms[kMaxTopK + kMaxSharedExperts];
    size_t count = 0;
    for (int slot_idx = 0; slot_idx < num_slots; ++slot_idx) {
      const int row = row_of_slot_[token_idx * num_slots + slot_idx];
      if (row >= 0) terms[count++] = {row, weight_of(token, slot_idx)};
    }
    const Output y = {problem_.y, problem_.y_dtype, shape_.hidden};
    routines_.combine(results_, {terms, count}, y, token);
  }

  const MoeProblem& problem_;
  const MoeShape& shape_;
  const Routines& routines_;
  Arena arena_;
  const int first_token_;
  int32_t* row_of_slot_;   // [tokens, top_k + num_shared]; -1 where the slot is skipped
  int32_t* token_of_row_;  // [rows]
  int32_t* slot_of_row_;   // [rows], counted within the token
  Rows tokens_;
  Output tokens_copy_ = {};  // Their values, for adapters.
  Output results_;           // [rows, hidden]
  std::vector<Batch> batches_;
};

void zero_unused_rows(const ExpertStack& stack, Dtype dtype, const Threads& threads) {
  const Kept& kept = stack.kept;
  if (!kept.rows) return;
  const int64_t first = std::clamp(*kept.count, 0, kept.capacity);
  const int64_t bytes = stack.intermediate * bytes_of(dtype);
  for_each_row(threads, kept.capacity - first, stack.intermediate, [&](int idx) {
    for (void* rows : {kept.gate, kept.up}) {
      if (rows) std::memset(static_cast<uint8_t*>(rows) + (first + idx) * bytes, 0, bytes);
    }
  });
}

}  // namespace

int64_t scratch_bytes(const MoeProblem& problem) {
  problem.require_kept_rows(1);
  const ExpertStack& routed = problem.routed;
  const int rank =
      std::max({routed.gate.adapter.rank, routed.up.adapter.rank, routed.down.adapter.rank});
  require(rank <= kMaxRank, "it fuses adapters of rank up to ", kMaxRank, ", got ", rank);
  kPortable.product_for(problem.arithmetic.weights, problem.arithmetic.rows);
  const auto is_not_nvfp4 = [](const Weights& weights) { return !weights.outer_scales; };
  require(problem.arithmetic.rows != Dtype::kS8 || problem.all_weights(is_not_nvfp4),
          "it has no kernel for NVFP4 weights by int8 rows");
  return max_chunk_tokens(problem) * token_bytes(problem) + Chunk::kArrays * Arena::kSlack;
}

void run(const MoeProblem& problem, const Resources& resources) {
  zero_unused_rows(problem.routed, problem.backward_dtype, resources.threads);
  zero_unused_rows(problem.shared, problem.backward_dtype, resources.threads);
  split_evenly(problem.shape.num_tokens, max_chunk_tokens(problem), [&](int first, int count) {
    Chunk(problem, resources, first, count).run(resources.threads);
  });
}

}  // namespace megamoe::cpu
