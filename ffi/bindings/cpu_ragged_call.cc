#include "bindings/cpu_ragged_call.h"

#include "bindings/ragged_call.h"
#include "bindings/weights_call.h"

namespace megamoe {

cpu::UpdatedDot read_updated_dot(Call& call) {
  const Buffer *low = call.find_operand("low"), *factors = call.find_operand("factors");
  cpu::UpdatedDot problem = {read_ragged_dot(call)};
  if (!low && !factors) return problem;
  require(low && factors && is_wide_float(low->dtype) && factors->dtype == low->dtype,
          "it needs low and factors of one float dtype");
  const int rank = low->extent(1, 2);
  problem.low = {low->as<const void>(low->dtype, {problem.groups.num_rows, rank}), low->dtype,
                 nullptr, rank};
  problem.factors =
      read_weights(call, "factors", {problem.groups.count}, problem.out_width(), rank, false);
  problem.scale = call.attribute<float>("update_scale");
  return problem;
}

cpu::TakeRows read_take_rows(Call& call) {
  const Buffer &rows = call.operand("rows"), &indices = call.operand("indices");
  const int num_rows = rows.extent(0, 2), width = rows.extent(1, 2), count = indices.extent(0, 1);
  require(rows.size() > 0 && bits_of(rows.dtype) >= 8 && width <= cpu::kMaxMatmulWidth,
          "it needs rows of whole bytes, neither empty nor wider than ", cpu::kMaxMatmulWidth);
  call.require_all_operands_read();
  return {.rows = rows.as<const uint8_t>(rows.dtype, {num_rows, width}),
          .indices = indices.as<const int32_t>(Dtype::kS32, {count}),
          .out = call.result("y").as<uint8_t>(rows.dtype, {count, width}),
          .num_rows = num_rows,
          .num_indices = count,
          .row_bytes = width * bytes_of(rows.dtype),
          .room = call.integer_attribute("room", 0, INT32_MAX)};
}

}  // namespace megamoe
