#include "bindings/ragged_call.h"

#include "bindings/moe_call.h"
#include "bindings/weights_call.h"

namespace megamoe {
namespace {

Groups read_groups(Call& call) {
  const Buffer &sizes = call.operand("group_sizes"), *indices = call.find_operand("lhs.indices");
  const int count = sizes.extent(0, 1);
  const int num_rows = indices ? indices->extent(0, 1) : call.operand("lhs").extent(0, 2);
  require(count > 0 && num_rows > 0, "it needs at least one group and one row");
  require(num_rows <= kMaxRaggedRows, "it takes at most ", kMaxRaggedRows, " rows, got ", num_rows);
  return {sizes.as<const int32_t>(Dtype::kS32, {count}), count, num_rows};
}

RaggedRows read_rows(Call& call, const std::string& name, int num_rows) {
  const Buffer& values = call.operand(name);
  const auto* indices = call.optional_operand<int32_t>(name + ".indices", Dtype::kS32, {num_rows});
  const int height = indices ? values.extent(0, 2) : num_rows, width = values.extent(1, 2);
  require(height > 0 && width > 0, name, " is empty");
  const void* data = values.as<const void>(values.dtype, {height, width});
  RaggedRows rows = {data, values.dtype, nullptr, width, indices, height};
  if (!is_wide_float(values.dtype)) {
    require(values.dtype == Dtype::kE4m3 || values.dtype == Dtype::kS8, name, " cannot be ",
            name_of(values.dtype));
    const Shape blocks = {height, ceil_div(width, kScaleBlock)};
    rows.scales = call.operand(name + ".scale").as<const float>(Dtype::kF32, blocks);
  }
  return rows;
}

template <class Problem>
void read_result(Problem& problem, Call& call, const Shape& shape) {
  const Buffer& y = call.result("y");
  require(is_wide_float(y.dtype), "y cannot be ", name_of(y.dtype));
  problem.out = y.as<void>(y.dtype, shape), problem.out_dtype = y.dtype;
}

void read_second_product(RaggedDot& problem, Call& call, const Shape& leading) {
  const RaggedRows& first = problem.lhs;
  const RaggedRows& second = problem.second_lhs =
      read_rows(call, "second.lhs", problem.groups.num_rows);
  require(is_wide_float(first.dtype) && second.dtype == first.dtype &&
              second.width == first.width && !first.indices && !second.indices,
          "it adds two products only of float rows of one dtype and width, which are not gathered");
  problem.second_rhs =
      read_weights(call, "second.rhs", leading, problem.rhs.columns, problem.rhs.depth, false);
  const auto format = [](const Weights& w) {
    return std::tuple(w.dtype, w.scale_dtype, w.block_columns, w.group, bool(w.zero_points));
  };
  require(format(problem.rhs) == format(problem.second_rhs),
          "it adds two products only of weights in one format");
}

RaggedUpdate read_update(Call& call, const Groups& groups, int width) {
  const RaggedRows low = read_rows(call, "low", groups.num_rows);
  const Weights factors = read_weights(call, "factors", {groups.count}, width, low.width, false);
  require(is_wide_float(low.dtype) && factors.dtype == low.dtype && !low.indices,
          "it needs low and factors of one float dtype, and gathers neither");
  return {low, factors, call.attribute<float>("update_scale")};
}

ActivationGradient read_activation_gradient(Call& call, const RaggedDot& problem) {
  const Dtype dtype = problem.out_dtype, rows = call.dtype_attribute("rows");
  require(problem.lhs.dtype == dtype && !problem.second_lhs.values,
          "an activation's gradient needs a single product, of rows in the dtype of its results");
  require(rows == dtype || rows == Dtype::kE4m3 || rows == Dtype::kS8, "beside ", name_of(dtype),
          ", the intermediate cannot be rounded to ", name_of(rows));
  const int num_rows = problem.groups.num_rows, width = problem.out_width();
  const Shape shape = {num_rows, width}, parts = {ceil_div(width, kScaleBlock), num_rows};
  const auto operand = [&](const char* name) { return call.operand(name).as<void>(dtype, shape); };
  const auto result = [&](const char* name) { return call.result(name).as<void>(dtype, shape); };
  const Activation activation = read_activation(call);
  const bool wants_intermediate = call.integer_attribute("wants_intermediate", 0, 1);
  return {.activation = activation,
          .rows = rows,
          .gate = activation.is_gated() ? operand("gate") : nullptr,
          .up = operand("up"),
          .weights = call.operand("weights").as<const float>(Dtype::kF32, {num_rows}),
          .dgate = activation.is_gated() ? result("dgate") : nullptr,
          .intermediate = wants_intermediate ? result("intermediate") : nullptr,
          .dweights = call.result("dweights").as<float>(Dtype::kF32, parts)};
}

}  // namespace

RaggedDot read_ragged_dot(Call& call) {
  RaggedDot problem = {.groups = read_groups(call)};
  const Groups& groups = problem.groups;
  problem.lhs = read_rows(call, "lhs", groups.num_rows);
  problem.transpose_rhs = call.integer_attribute("transpose_rhs", 0, 1);

  const Buffer& rhs = call.operand("rhs");
  const size_t rank = rhs.shape.size() == 3 ? 3 : 4;
  problem.num_layers = rank == 4 ? rhs.extent(0, rank) : 1;
  require(1 <= problem.num_layers && problem.num_layers <= INT32_MAX / groups.count,
          "it cannot take ", problem.num_layers, " layers");
  const Shape leading = rank == 4 ? Shape{problem.num_layers, groups.count} : Shape{groups.count};
  const int width = rhs.extent(rank - (problem.transpose_rhs ? 2 : 1), rank),
            depth = problem.lhs.width;
  require(width > 0, "rhs is empty");
  problem.rhs = problem.transpose_rhs ? read_weights(call, "rhs", leading, width, depth, false)
                                      : read_weights(call, "rhs", leading, depth, width, false);
  problem.layer = call.operand("layer").as<const int32_t>(Dtype::kS32, {});
  read_result(problem, call, {groups.num_rows, width});
  if (call.find_operand("second.lhs")) read_second_product(problem, call, leading);
  if (call.find_operand("low")) problem.update = read_update(call, groups, width);
  if (call.find_operand("up")) problem.through = read_activation_gradient(call, problem);
  call.require_all_operands_read();
  return problem;
}

RaggedOuter read_ragged_outer(Call& call) {
  RaggedOuter problem = {.groups = read_groups(call)};
  problem.lhs = read_rows(call, "lhs", problem.groups.num_rows);
  problem.rhs = read_rows(call, "rhs", problem.groups.num_rows);
  require(is_wide_float(problem.lhs.dtype) && problem.rhs.dtype == problem.lhs.dtype,
          "it needs operands of one float dtype");
  read_result(problem, call, {problem.groups.count, problem.lhs.width, problem.rhs.width});
  call.require_all_operands_read();
  return problem;
}

}  // namespace megamoe
