// Reads the calls that only the CPU kernel takes, from jax_megamoe/dense and jax_megamoe/ragged.
#pragma once

#include "bindings/ragged_call.h"
#include "bindings/weights_call.h"
#include "cpu/ops.h"

namespace megamoe {

inline cpu::MatmulProblem read_cpu_matmul(Call& call) {
  static constexpr int32_t kMaxRows = 1 << 28, kOnlyLayer = 0;
  const Buffer &x = call.operand("x"), &y = call.result("y");
  const int m = x.extent(0, 2), k = x.extent(1, 2), n = y.extent(1, 2);
  require(m > 0 && k > 0 && n > 0, "a product of ", m, " x ", k, " x ", n, " is empty");
  require(m <= kMaxRows, "it takes at most ", kMaxRows, " rows, got ", m);
  cpu::require_widths(k, n);
  require(is_wide_float(x.dtype) || x.dtype == Dtype::kS8, "x cannot be ", name_of(x.dtype));
  require(is_wide_float(y.dtype) || y.dtype == Dtype::kS32, "y cannot be ", name_of(y.dtype));

  const float* x_scales =
      call.optional_operand<float>("x.scale", Dtype::kF32, {m, ceil_div(k, kScaleBlock)});
  const int32_t* layer = call.optional_operand<int32_t>("layer", Dtype::kS32, {});
  const int num_layers = layer ? call.operand("w").extent(0, 3) : 1;
  require(num_layers > 0, "its stack of matrices is empty");
  const Shape leading = layer ? Shape{num_layers} : Shape{};
  const Weights w =
      read_weights(call, "w", leading, n, k, !call.integer_attribute("transpose_w", 0, 1));
  require(!w.zero_points, "it takes no zero points");
  const cpu::Factors factors = {{{x.data, x.dtype, x_scales, k}}, w};
  const Groups all_rows = {&kMaxRows, 1, m};  // A group ends with the rows.
  const cpu::Output result = {y.as<void>(y.dtype, {m, n}), y.dtype, n};
  cpu::MatmulProblem problem = {factors, all_rows, result, layer ? layer : &kOnlyLayer, num_layers};
  if (const Buffer* addend = call.find_operand("addend")) {
    require(y.dtype != Dtype::kS32, "an integer product takes no addend");
    const bool one_row = addend->size() == n;
    problem.addend = addend->as<const float>(Dtype::kF32, {one_row ? 1 : m, n});
    problem.addend_stride = one_row ? 0 : n;
  }
  call.require_all_operands_read();
  return problem;
}

inline cpu::MatmulProblem read_cpu_ragged_dot(Call& call) {
  const RaggedDot dot = read_ragged_dot(call);
  cpu::require_widths(dot.rhs.columns, dot.rhs.depth);
  const auto factors = [&](const RaggedRows& lhs, const Weights& rhs) {
    return cpu::Factors{{lhs}, dot.transpose_rhs ? rhs : cpu::transposed(rhs)};
  };
  const cpu::Output y = {dot.out, dot.out_dtype, dot.out_width()};
  cpu::MatmulProblem problem = {factors(dot.lhs, dot.rhs), dot.groups, y, dot.layer,
                                dot.num_layers};
  if (dot.second_lhs.values) problem.second = factors(dot.second_lhs, dot.second_rhs);
  problem.through = dot.through;
  if (dot.update.low.width == 0) return problem;

  cpu::require_widths(y.width, dot.update.low.width);
  cpu::Input x = {dot.update.low};
  x.scale = dot.update.scale;
  problem.update = cpu::Factors{x, dot.update.factors};
  return problem;
}

}  // namespace megamoe
