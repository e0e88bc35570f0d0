#include "bindings/ragged_call.h"

#include "bindings/weights_call.h"

namespace megamoe {
namespace {

Groups read_groups(Call& call) {
  const Buffer& sizes = call.operand("group_sizes");
  const int count = sizes.extent(0, 1), num_rows = call.operand("lhs").extent(0, 2);
  require(count > 0 && num_rows > 0, "it needs at least one group and one row");
  require(num_rows <= kMaxRaggedRows, "it takes at most ", kMaxRaggedRows, " rows, got ", num_rows);
  return {sizes.as<const int32_t>(Dtype::kS32, {count}), count, num_rows};
}

RaggedRows read_rows(Call& call, const std::string& name, int num_rows) {
  const Buffer& values = call.operand(name);
  const int width = values.extent(1, 2);
  require(width > 0, name, " is empty");
  RaggedRows rows = {values.as<const void>(values.dtype, {num_rows, width}), values.dtype, nullptr,
                     width};
  if (!is_wide_float(values.dtype)) {
    require(values.dtype == Dtype::kE4m3 || values.dtype == Dtype::kS8, name, " cannot be ",
            name_of(values.dtype));
    const Shape blocks = {num_rows, ceil_div(width, kScaleBlock)};
    rows.scales = call.operand(name + ".scale").as<const float>(Dtype::kF32, blocks);
  }
  return rows;
}

template <class Problem>
void read_result(Problem& problem, Call& call, const Shape& shape) {
  const Buffer& y = call.result("y");
  require(is_wide_float(y.dtype), "y cannot be ", name_of(y.dtype));
  problem.out = y.as<void>(y.dtype, shape), problem.out_dtype = y.dtype;
  call.require_all_operands_read();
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
  return problem;
}

RaggedOuter read_ragged_outer(Call& call) {
  RaggedOuter problem = {.groups = read_groups(call)};
  problem.lhs = read_rows(call, "lhs", problem.groups.num_rows);
  problem.rhs = read_rows(call, "rhs", problem.groups.num_rows);
  require(is_wide_float(problem.lhs.dtype) && problem.rhs.dtype == problem.lhs.dtype,
          "it needs operands of one float dtype");
  read_result(problem, call, {problem.groups.count, problem.lhs.width, problem.rhs.width});
  return problem;
}

}  // namespace megamoe
