#include "bindings/weights_call.h"

namespace megamoe {
namespace {

void read_scales(Weights& weights, const Buffer& scales, const Shape& leading) {
  const size_t rank = leading.size() + 2;
  const Dtype dtype = weights.scale_dtype = scales.dtype;
  require(is_wide_float(dtype) || dtype == Dtype::kE8m0, scales.name, " cannot be ",
          name_of(dtype));
  const bool in_blocks = dtype == Dtype::kF32 && scales.extent(rank - 2, rank) != weights.columns;
  weights.block_columns = in_blocks ? kScaleBlock : 1;
  weights.group = kMinGroup;
  while (weights.groups() > std::max(scales.extent(rank - 1, rank), 1)) weights.group *= 2;
  weights.scales =
      scales.as<const void>(dtype, stacked(leading, {weights.column_blocks(), weights.groups()}));
}

}  // namespace

Shape stacked(Shape leading, const Shape& trailing) {
  leading.insert(leading.end(), trailing.begin(), trailing.end());
  return leading;
}

Weights read_weights(Call& call, const std::string& name, const Shape& leading, int columns,
                     int depth, bool depth_first) {
  const Buffer& codes = call.operand(name);
  const Shape matrix = depth_first ? Shape{depth, columns} : Shape{columns, depth};
  Weights weights = {.codes = codes.as<const void>(codes.dtype, stacked(leading, matrix)),
                     .dtype = codes.dtype,
                     .columns = columns,
                     .depth = depth,
                     .depth_first = depth_first};
  if (!is_wide_float(codes.dtype)) {
    require(!depth_first, "quantised weights must lie as [out, in]");
    read_scales(weights, call.operand(name + ".scale"), leading);
  }
  return weights;
}

}  // namespace megamoe
