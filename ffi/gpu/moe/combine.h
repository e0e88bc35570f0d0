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

  // Adds `count` rows from `results`. `weight_of(i, weight)` says whether row i was written at all.
  template <int kInFlight, class WeightOf>
  DEVICE void add(const uint16_t* results, int count, WeightOf&& weight_of) {
#pragma unroll 1
    for (int first = 0; first < count; first += kInFlight) {
      Packed<kResults, kValues> rows[kInFlight][2];
      float weights[kInFlight];
      bool written[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        written[i] = weight_of(first + i < count ? first + i : first, weights[i]);
        written[i] &= first + i < count;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (written[i]) rows[i][0].load(results, element(first + i, 0));
        if (written[i]) rows[i][1].load(results, element(first + i, 1));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (written[i]) add_row(rows[i], weights[i]);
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
DEVICE void combine(const Layer& layer, Worker worker, bool succeeded) {
  using Sum = TokenSum<kResults>;
  const MoeProblem& problem = layer.problem;
  const MoeShape& shape = problem.shape;
  const uint32_t num_experts = shape.num_experts * layer.num_ranks();
  const int per_token = shape.hidden / (2 * Sum::kValues);
  for (int share = worker.idx; share < shape.num_tokens * per_token; share += worker.count) {
    const int64_t token = share / per_token, first_slot = token * shape.top_k;
    Sum sum(shape.hidden, share % per_token * Sum::kValues, succeeded ? 0 : NAN);
    if (succeeded) {
      const uint16_t* results = layer.buffers.exchange.results + first_slot * shape.hidden;
      sum.template add<8>(results, shape.top_k, [&](int k, float& weight) {
        weight = hw::load_constant(problem.weights + first_slot + k);
        return uint32_t(hw::load_constant(problem.ids + first_slot + k)) < num_experts;
      });
      results = layer.buffers.shared_results + token * shape.num_shared * shape.hidden;
      sum.template add<1>(results, shape.num_shared, [&](int i, float& weight) {
        const float* weights = problem.shared_weights;
        weight = weights ? hw::load_constant(weights + token * shape.num_shared + i) : 1;
        return SharedSlots{layer}.used_by(token);
      });
    }
    sum.store(problem.y, problem.y_dtype, token);
  }
}

}  // namespace megamoe::moe
