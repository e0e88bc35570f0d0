// The last phase: the results of each token's slots are summed by weight, in slot order, and
// rounded once.
#pragma once

#include "gpu/elements.h"
#include "gpu/moe/publish.h"
#include "gpu/moe/routing.h"

namespace megamoe::moe {

// A thread's share of one token: 8 channels in each half of the row, so that a warp's reads are
// contiguous and each thread has enough of them in flight.
template <Dtype kResults>
class TokenSum {
 public:
  static constexpr int kValues = 8;

  DEVICE TokenSum(int hidden, int channel, float start) : hidden_(hidden), channel_(channel) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) sums_[0][i] = sums_[1][i] = start;
  }

  // Adds `count` terms. `term_of(i, weight)` gives term i's row in `results`, or -1 if it has none.
  template <int kInFlight, class TermOf>
  DEVICE void add(const uint16_t* results, int count, TermOf&& term_of) {
#pragma unroll 1
    for (int first = 0; first < count; first += kInFlight) {
      Packed<kResults, kValues> rows[kInFlight][2];
      float weights[kInFlight];
      int places[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        places[i] = term_of(first + i < count ? first + i : first, weights[i]);
        if (first + i >= count) places[i] = -1;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (places[i] >= 0) rows[i][0].load(results, element(places[i], 0));
        if (places[i] >= 0) rows[i][1].load(results, element(places[i], 1));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (places[i] >= 0) add_row(rows[i], weights[i]);
      }
    }
  }

  DEVICE void store(void* y, Dtype dtype, int64_t token) const {
    with_wide_float(dtype, [&](auto type) {
      using Row = Packed<decltype(type)::value, kValues>;
      Row::from(sums_[0]).store(y, element(token, 0));
      Row::from(sums_[1]).store(y, element(token, 1));
    });
  }

 private:
  DEVICE int64_t element(int64_t row, int half) const {
    return row * hidden_ + half * (hidden_ / 2) + channel_;
  }

  DEVICE void add_row(const Packed<kResults, kValues> (&row)[2], float weight) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      sums_[0][i] = fmaf(weight, row[0][i], sums_[0][i]);
      sums_[1][i] = fmaf(weight, row[1][i], sums_[1][i]);
    }
  }

  int hidden_, channel_;
  float sums_[2][kValues];
};

// Without `succeeded`, no result can be trusted and the result is NaN.
template <Dtype kResults>
DEVICE void combine(const Layer& layer, const RoutingTables& tables, Worker worker,
                    bool succeeded) {
  using Sum = TokenSum<kResults>;
  const MoeProblem& problem = layer.problem;
  const MoeShape& shape = problem.shape;
  const uint32_t num_experts = shape.num_experts * layer.num_ranks();
  const int per_token = shape.hidden / (2 * Sum::kValues);
  for (int share = worker.idx; share < shape.num_tokens * per_token; share += worker.count) {
    const int64_t token = share / per_token, first_slot = token * shape.top_k;
    Sum sum(shape.hidden, share % per_token * Sum::kValues, succeeded ? 0 : NAN);
    if (succeeded) {
      const uint16_t* results = layer.buffers.exchange.results;
      const auto unsorted = [&](int expert) { return tables.first_route[expert] + int(token); };
      sum.template add<8>(results, shape.top_k, [&](int k, float& weight) {
        weight = hw::load_constant(problem.weights + first_slot + k);
        const uint32_t id = hw::load_constant(problem.ids + first_slot + k);
        if (id >= num_experts) return -1;
        return layer.sorts() ? int(first_slot) + k : unsorted(shape.num_shared + id);
      });
      if (layer.sorts()) results = layer.buffers.shared_results;
      sum.template add<1>(results, shape.num_shared, [&](int expert, float& weight) {
        const int slot = token * shape.num_shared + expert;
        weight = problem.shared_weights ? hw::load_constant(problem.shared_weights + slot) : 1;
        if (!SharedSlots{layer}.used_by(token)) return -1;
        return layer.sorts() ? slot : unsorted(expert);
      });
    }
    sum.store(problem.y, problem.y_dtype, token);
  }
}

}  // namespace megamoe::moe
