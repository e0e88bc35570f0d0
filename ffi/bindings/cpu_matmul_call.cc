#include "bindings/cpu_matmul_call.h"

#include "bindings/weights_call.h"

namespace megamoe {
namespace {

constexpr int kMaxWidth = cpu::kMaxMatmulWidth, kMaxRows = 1 << 28;

Weights read_w(Call& call, int k, int n) {
  require(k <= kMaxWidth && n <= kMaxWidth, "it takes k and n up to ", kMaxWidth, ", got k=", k,
          " and n=", n);
  const bool depth_first = !call.integer_attribute("transpose_w", 0, 1);
  const Weights w = read_weights(call, "w", {}, n, k, depth_first);
  require(!w.zero_points && !w.outer_scales, "it takes no zero points and no NVFP4 weights");
  const int last_axis = depth_first ? n : k;
  require(bits_of(w.dtype) > 4 || last_axis % 2 == 0,
          "it needs an even last axis in 4-bit weights, got ", last_axis);
  return w;
}

}  // namespace

cpu::MatmulProblem read_cpu_matmul_call(Call& call) {
  const Buffer &x = call.operand("x"), &y = call.result("y");
  const int m = x.extent(0, 2), k = x.extent(1, 2), n = y.extent(1, 2);
  require(m > 0 && k > 0 && n > 0, "a product of ", m, " x ", k, " x ", n, " is empty");
  require(m <= kMaxRows, "it takes at most ", kMaxRows, " rows, got ", m);
  require(is_wide_float(x.dtype), "x cannot be ", name_of(x.dtype));
  require(is_wide_float(y.dtype) || y.dtype == Dtype::kS32, "y cannot be ", name_of(y.dtype));

  cpu::MatmulProblem problem = {.num_rows = m,
                                .x = x.data,
                                .x_dtype = x.dtype,
                                .x_scales = call.optional_operand<float>(
                                    "x.scale", Dtype::kF32, {m, ceil_div(k, kScaleBlock)}),
                                .w = read_w(call, k, n),
                                .y = y.as<void>(y.dtype, {m, n}),
                                .y_dtype = y.dtype};
  if (const Buffer* addend = call.find_operand("addend")) {
    require(y.dtype != Dtype::kS32, "an integer product takes no addend");
    const bool one_row = addend->size() == n;
    problem.addend = addend->as<const float>(Dtype::kF32, {one_row ? 1 : m, n});
    problem.addend_stride = one_row ? 0 : n;
  }
  call.require_all_operands_read();
  return problem;
}

}  // namespace megamoe
