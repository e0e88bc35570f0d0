// Random experts, and what they compute in float64 with the kernel's roundings.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "common/moe_problem.h"
#include "inputs.h"

namespace megamoe::cases {

inline constexpr int kNumLayers = 2, kLayer = 1;

// In e4m3, each 128 channels share a float32 scale.
inline void round_row(Doubles& row, Dtype dtype) {
  if (dtype != kE4m3) {
    for (double& value : row) value = rounded(dtype, value);
    return;
  }
  for (size_t first = 0; first < row.size(); first += 128) {
    const size_t end = std::min(first + 128, row.size());
    float largest = 1e-30f;
    for (size_t idx = first; idx < end; ++idx)
      largest = std::max<float>(largest, std::abs(row[idx]));
    const float scale = largest * (1.0f / 448);
    for (size_t idx = first; idx < end; ++idx)
      row[idx] = rounded(kE4m3, float(row[idx]) / scale) * scale;
  }
}

inline double activate(const Activation& activation, double gate, double up) {
  const auto sigmoid = [](double value) { return 1 / (1 + std::exp(-value)); };
  const auto soft_cap = [](double value, double beta) { return beta * std::tanh(value / beta); };
  if (activation.kind == Activation::kRelu2) return up > 0 ? up * up : 0;
  if (activation.kind == Activation::kGeGlu) {
    const double inner = std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * gate * gate * gate);
    return gate / 2 * (1 + std::tanh(inner)) * up;
  }
  if (activation.kind == Activation::kSiTu) {
    return soft_cap(gate, activation.gate_beta) * sigmoid(gate) * soft_cap(up, activation.up_beta);
  }
  require(activation.kind == Activation::kSwiGlu, "the reference has no such activation");
  const double limit = activation.limit;
  gate = std::min(gate, limit);
  return gate * sigmoid(activation.alpha * gate) *
         (std::clamp(up, -limit, limit) + activation.up_offset);
}

struct ExpertForm {
  Storage storage;
  Dtype rows;
  bool has_biases;
  Activation activation;
  Dtype backward, factors;
  int rank;
};

inline constexpr float kAdapterScale = 0.7;

class RandomAdapter {
 public:
  RandomAdapter(const ExpertForm& form, int matrices, int columns, int depth) : form_(form) {
    if (form.rank == 0) return;
    a_ = Array(form.factors, matrices * form.rank * depth,
               [&](size_t) { return normal() / std::sqrt(depth); });
    b_ = Array(form.factors, matrices * columns * form.rank,
               [&](size_t) { return normal() / std::sqrt(form.rank); });
  }

  Adapter native() const { return {a_.data, b_.data, a_.dtype, b_.dtype, form_.rank, true}; }

  void add_to(Doubles& out, int matrix, const Doubles& row) const {
    const auto narrow = [&](double value) { return rounded(form_.backward, value); };
    for (int rank = 0; rank < form_.rank; ++rank) {
      double low = 0;
      for (size_t idx = 0; idx < row.size(); ++idx) {
        low += narrow(row[idx]) * narrow(a_[(matrix * form_.rank + rank) * row.size() + idx]);
      }
      for (size_t column = 0; column < out.size(); ++column) {
        const double b = b_[(matrix * out.size() + column) * form_.rank + rank];
        out[column] += kAdapterScale * narrow(low) * narrow(b);
      }
    }
  }

 private:
  ExpertForm form_;
  Array a_, b_;
};

class RandomProjection {
 public:
  RandomProjection(const ExpertForm& form, int matrices, int columns, int depth)
      : random_(form.storage, form.rows, matrices, columns, depth),
        bias_(form.has_biases ? random_codes(kF32, matrices * columns) : Array()),
        adapter_(form, matrices, columns, depth) {}

  Projection native() const { return {random_.weights, bias_.floats(), adapter_.native()}; }

  Doubles apply(int matrix, const Doubles& row) const {
    Doubles out(random_.weights.columns);
    for (size_t column = 0; column < out.size(); ++column) {
      const size_t line = matrix * out.size() + column;
      out[column] = std::inner_product(row.begin(), row.end(), &random_.values[line * row.size()],
                                       bias_.or_else(line, 0));
    }
    adapter_.add_to(out, matrix, row);
    return out;
  }

 private:
  RandomWeights random_;
  Array bias_;
  RandomAdapter adapter_;
};

class RandomExperts {
 public:
  RandomExperts(const ExpertForm& form, int count, int hidden, int intermediate)
      : form_(form),
        count_(count),
        intermediate_(intermediate),
        gate_(form, kNumLayers * count, intermediate, hidden),
        up_(form, kNumLayers * count, intermediate, hidden),
        down_(form, kNumLayers * count, hidden, intermediate) {}

  ExpertStack native() const {
    const Projection gate = form_.activation.is_gated() ? gate_.native() : Projection{};
    return {gate, up_.native(), down_.native(), kNumLayers, count_, intermediate_};
  }

  Doubles gate(int expert, const Doubles& row) const {
    return gate_.apply(kLayer * count_ + expert, row);
  }
  Doubles up(int expert, const Doubles& row) const {
    return up_.apply(kLayer * count_ + expert, row);
  }

  // Adds the weighted result of an expert of kLayer to `sums`.
  void add_result(int expert, double weight, const Doubles& row, double* sums) const {
    const int matrix = kLayer * count_ + expert;
    Doubles middle = gate(expert, row);
    const Doubles ups = up(expert, row);
    for (int idx = 0; idx < intermediate_; ++idx)
      middle[idx] = activate(form_.activation, middle[idx], ups[idx]);
    round_row(middle, form_.rows);
    const Dtype results = form_.rows == kF16 ? kF16 : kBf16;
    for (double value : down_.apply(matrix, middle)) *sums++ += weight * rounded(results, value);
  }

 private:
  ExpertForm form_;
  int count_, intermediate_;
  RandomProjection gate_, up_, down_;
};

}  // namespace megamoe::cases
