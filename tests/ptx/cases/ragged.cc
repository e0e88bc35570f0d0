// The grouped products, in every variant that takes each case. A forward product and its input
// gradient read the same weights in the two ways, and the weight gradient is `outer`.
#include <optional>

#include "cases.h"
#include "moe_reference.h"
#include "sm90/ragged/launch.h"

namespace megamoe::cases {
namespace {

// One group is empty, and the last rows are in none. Those hold NaN, which must reach no result.
constexpr int kSizes[] = {70, 0, 201, 1, 64}, kNumGroups = 5, kRowsInGroups = 336, kNumRows = 350;
constexpr int kNumTokens = 90;
constexpr int kColumns = 328, kDepth = 608, kOuterWidth = 200;

int group_of(int row) {
  int group = 0;
  while (row >= kSizes[group]) row -= kSizes[group++];
  return group;
}

Groups make_groups() {
  return {Array(kS32, kNumGroups, [](size_t group) { return kSizes[group]; }).ints(), kNumGroups,
          kNumRows};
}

struct RandomRows {
  RaggedRows rows;
  Doubles values;

  RandomRows(Dtype dtype, int width) {
    const Array codes(dtype, kNumRows * width, [&](size_t idx) {
      return int(idx) < kRowsInGroups * width ? normal() * typical_code(dtype) : NAN;
    });
    const int blocks = ceil_div(width, 128);
    const Array scales =
        dtype == kE4m3 ? random_scales(kNumRows * blocks, 1 / typical_code(dtype)) : Array();
    rows = {codes.data, dtype, scales.floats(), width};
    values = codes.values();
    for (size_t idx = 0; idx < values.size(); ++idx) {
      values[idx] *= scales.or_else(idx / width * blocks + idx % width / 128, 1);
    }
  }
};

// Every token is finite, and the first and last are named by indices that must be clamped.
RandomRows gathered_rows(Dtype dtype, int width) {
  RandomRows gathered(dtype, width);
  const Doubles tokens = gathered.values;
  const Array indices(kS32, kNumRows, [](size_t) { return int(uniform(-3, kNumTokens + 3)); });
  for (int row = 0; row < kNumRows; ++row) {
    const int token = std::clamp<int>(indices[row], 0, kNumTokens - 1);
    std::copy_n(&tokens[token * width], width, &gathered.values[row * width]);
  }
  gathered.rows.indices = indices.ints(), gathered.rows.num_tokens = kNumTokens;
  return gathered;
}

RandomRows random_rows(Dtype dtype, int width, bool is_gathered) {
  return is_gathered ? gathered_rows(dtype, width) : RandomRows(dtype, width);
}

// `matrices` are those of one layer.
void add_product(Doubles& sums, const RandomRows& x, const double* matrices, bool transposed,
                 double factor = 1) {
  const int k = x.rows.width, n = sums.size() / kNumRows;
  for (int row = 0; row < kRowsInGroups; ++row) {
    const double* matrix = matrices + group_of(row) * n * k;
    for (int column = 0; column < n; ++column) {
      for (int depth = 0; depth < k; ++depth) {
        sums[row * n + column] += factor * x.values[row * k + depth] *
                                  matrix[transposed ? column * k + depth : depth * n + column];
      }
    }
  }
}

// What a product has besides two plain operands.
struct Extras {
  std::string name;
  bool is_gathered, has_second;
  int rank;
  std::optional<Activation> activation;
  bool rounds_to_e4m3;
};

class RandomActivation {
 public:
  RandomActivation(const Extras& extras, Dtype dtype, int width)
      : activation_(*extras.activation),
        rows_(extras.rounds_to_e4m3 ? kE4m3 : dtype),
        width_(width),
        gate_(activation_.is_gated() ? inputs(dtype, width, -2, 2) : Array()),
        up_(inputs(dtype, width, -2, 2)),
        weights_(inputs(kF32, 1, 0.5, 1)),
        dgate_(gate_.data ? Array(dtype, up_.size) : Array()),
        intermediate_(dtype, up_.size),
        dweights_(kF32, ceil_div(width, 128) * kNumRows) {}

  ActivationGradient native() const {
    return {activation_,       rows_,       gate_.data,         up_.data,
            weights_.floats(), dgate_.data, intermediate_.data, dweights_.floats()};
  }

  // Slopes are central differences, which at a clamp give half the slope, as JAX does.
  void compare(const Array& dup, const Doubles& unweighted, Comparison& comparison) const {
    constexpr double kStep = 1e-6;
    Doubles along_gate(dup.size), along_up(dup.size), weighted(dup.size), parts(dweights_.size);
    for (int row = 0; row < kRowsInGroups; ++row) {
      Doubles values(width_);
      for (int column = 0; column < width_; ++column) values[column] = at(row * width_ + column);
      round_row(values, rows_);
      if (dup.dtype == kBf16) round_row(values, kBf16);
      for (int column = 0, idx = row * width_; column < width_; ++column, ++idx) {
        const double factor = weights_[row] * unweighted[idx] / (2 * kStep);
        along_gate[idx] = factor * (at(idx, kStep, 0) - at(idx, -kStep, 0));
        along_up[idx] = factor * (at(idx, 0, kStep) - at(idx, 0, -kStep));
        weighted[idx] = weights_[row] * values[column];
        parts[column / 128 * kNumRows + row] += unweighted[idx] * values[column];
      }
    }
    if (dgate_.data) comparison.add(dgate_, along_gate);
    comparison.add(dup, along_up);
    comparison.add(intermediate_, weighted);
    comparison.add(dweights_, parts);
  }

 private:
  static Array inputs(Dtype dtype, int width, double low, double high) {
    return Array(dtype, kNumRows * width, [=](size_t idx) {
      return int(idx) < kRowsInGroups * width ? uniform(low, high) : NAN;
    });
  }

  double at(int idx, double gate_step = 0, double up_step = 0) const {
    const double up = up_[idx] + up_step;
    if (!gate_.data) return up > 0 ? up * up : 0;
    return activate(activation_, gate_[idx] + gate_step, up);
  }

  Activation activation_;
  Dtype rows_;
  int width_;
  Array gate_, up_, weights_, dgate_, intermediate_, dweights_;
};

// `form` has no arrays: it only tells the launch code which variants take the case.
void run_dot(RaggedDot form, Storage storage, const Extras& extras, const ragged::Variant& variant,
             Comparison& comparison) {
  const int k = form.lhs.width, n = form.out_width();
  const Array out(form.out_dtype, kNumRows * n);
  RaggedDot problem = {make_groups(),      {},         {},       form.transpose_rhs,
                       device_int(kLayer), kNumLayers, out.data, out.dtype};
  Doubles want(out.size);
  const auto add_term = [&](RaggedRows& lhs, Weights& rhs) {
    const RandomRows x = random_rows(form.lhs.dtype, k, extras.is_gathered);
    const RandomWeights w(storage, form.lhs.dtype, kNumLayers * kNumGroups, kColumns, kDepth);
    add_product(want, x, &w.values[kLayer * kNumGroups * n * k], form.transpose_rhs);
    lhs = x.rows, rhs = w.weights;
  };
  add_term(problem.lhs, problem.rhs);
  if (extras.has_second) add_term(problem.second_lhs, problem.second_rhs);
  if (extras.rank) {
    const Dtype dtype = is_16_bit(form.lhs.dtype) ? form.lhs.dtype : kBf16;
    const RandomRows low(dtype, extras.rank);
    const RandomWeights factors({dtype}, dtype, kNumGroups, n, extras.rank);
    problem.update = {low.rows, factors.weights, 0.3f};
    add_product(want, low, factors.values.data(), true, problem.update.scale);
  }
  std::optional<RandomActivation> through;
  if (extras.activation) problem.through = through.emplace(extras, out.dtype, n).native();

  hw::Stream stream = {};
  ragged::launch(stream, variant, problem);
  executor::synchronize();
  through ? through->compare(out, want, comparison) : comparison.add(out, want);
}

enum Gathered { kNeither, kLhs, kRhs };

void run_outer(RaggedOuter form, Gathered gathered, const ragged::Variant& variant,
               Comparison& comparison) {
  const int k = form.lhs.width, n = form.rhs.width;
  const RandomRows lhs = random_rows(form.lhs.dtype, k, gathered == kLhs);
  const RandomRows rhs = random_rows(form.rhs.dtype, n, gathered == kRhs);
  const Array out(form.out_dtype, kNumGroups * k * n);
  hw::Stream stream = {};
  ragged::launch(stream, variant,
                 RaggedOuter{make_groups(), lhs.rows, rhs.rows, out.data, out.dtype});
  executor::synchronize();

  Doubles want(out.size);
  for (int row = 0; row < kRowsInGroups; ++row) {
    double* matrix = &want[group_of(row) * k * n];
    for (int idx = 0; idx < k * n; ++idx) {
      matrix[idx] += lhs.values[row * k + idx / n] * rhs.values[row * n + idx % n];
    }
  }
  comparison.add(out, want);
}

void dot_in_each_variant(Dtype rows, Storage storage, bool transposed, Dtype out,
                         const Extras& extras = {}) {
  const RaggedDot form = {.groups = {.count = kNumGroups, .num_rows = kNumRows},
                          .lhs = {.dtype = rows, .width = transposed ? kDepth : kColumns},
                          .rhs = {.dtype = storage.codes,
                                  .scale_dtype = storage.scales,
                                  .columns = kColumns,
                                  .depth = kDepth,
                                  .block_columns = storage.block_columns,
                                  .group = storage.group},
                          .transpose_rhs = transposed,
                          .out_dtype = out,
                          .through = {.up = extras.activation ? &extras : nullptr}};
  for (const ragged::Variant* variant : ragged::variants_for(form)) {
    run_case(concat("ragged dot ", short_name(rows), " x ", storage.name(),
                    transposed ? " [n,k]" : " [k,n]", extras.name, " -> ", short_name(out), " ",
                    variant->tiling.name),
             out == kF32 ? kExact : kRounded,
             [&](Comparison& comparison) { run_dot(form, storage, extras, *variant, comparison); });
  }
}

void outer_in_each_variant(Dtype rows, Dtype out, Gathered gathered = kNeither) {
  const RaggedOuter form = {.groups = {.count = kNumGroups, .num_rows = kNumRows},
                            .lhs = {.dtype = rows, .width = kOuterWidth},
                            .rhs = {.dtype = rows, .width = kColumns},
                            .out_dtype = out};
  for (const ragged::Variant* variant : ragged::variants_for(form)) {
    const char* titles[] = {"", " of gathered lhs", " of gathered rhs"};
    run_case(concat("ragged outer ", short_name(rows), titles[gathered], " -> ", short_name(out),
                    " ", variant->tiling.name),
             out == kF32 ? kExact : kRounded,
             [&](Comparison& comparison) { run_outer(form, gathered, *variant, comparison); });
  }
}

void backward_cases() {
  outer_in_each_variant(kBf16, kF32, kLhs);
  outer_in_each_variant(kF16, kF32, kRhs);
  dot_in_each_variant(kBf16, {kBf16}, true, kF32, {" gathered", true});
  dot_in_each_variant(kBf16, {kBf16}, false, kF32, {" twice", false, true});
  dot_in_each_variant(kBf16, kNvfp4, false, kF32, {" twice, updated", false, true, 8});
  dot_in_each_variant(kF16, with_zero_points(kS4, kF16, 32), true, kF32, {" twice", false, true});
  dot_in_each_variant(kE4m3, kBlockFp8, true, kF32, {" updated", false, false, 72});

  const Activation swiglu = {Activation::kSwiGlu, 1.5, 1.702, 1}, geglu = {Activation::kGeGlu};
  const Activation situ = {.kind = Activation::kSiTu, .gate_beta = 4, .up_beta = 25};
  const Activation relu2 = {Activation::kRelu2}, plain = {Activation::kSwiGlu, INFINITY, 1};
  dot_in_each_variant(kBf16, {kBf16}, false, kBf16, {" gathered, SwiGLU", true, false, 0, swiglu});
  dot_in_each_variant(kBf16, kNvfp4, false, kBf16, {" plain SwiGLU", false, false, 0, plain});
  dot_in_each_variant(kF16, {kF16}, true, kF16, {" SiTU", false, false, 0, situ});
  dot_in_each_variant(kF16, kMxfp4, false, kF16,
                      {" gathered, updated, ReLU2", true, false, 16, relu2});
  dot_in_each_variant(kBf16, kBlockFp8, false, kBf16,
                      {" GeGLU in e4m3", false, false, 0, geglu, true});
}

}  // namespace

void ragged_cases() {
  backward_cases();
  for (auto [rows, out] :
       {std::pair(kBf16, kF32), std::pair(kBf16, kBf16), std::pair(kF16, kF16)}) {
    for (bool transposed : {false, true}) dot_in_each_variant(rows, {rows}, transposed, out);
    outer_in_each_variant(rows, out);
  }
  dot_in_each_variant(kE4m3, kBlockFp8, true, kF32);
  for (Storage storage : {kBlockFp8, kMxfp4, Storage{kS4, kBf16, 1, 32},
                          Storage{kS8, kF32, 1, 1024}, Storage{kE5m2, kF16, 1, 64}, kNvfp4,
                          with_zero_points(kS4, kF16, 32), with_zero_points(kS8, kBf16, 128)}) {
    for (Dtype rows : {kBf16, kF16}) {
      for (bool transposed : {false, true}) dot_in_each_variant(rows, storage, transposed, kF32);
    }
  }
}

}  // namespace megamoe::cases
