// The rules are those of the comment on cuTensorMapEncodeTiled in cuda.h.
#include "tensor_map.h"

#include <cstring>

#include "executor.h"

namespace executor {
namespace {

// Each stride is the one below it times at least that axis's extent. Only the first may be padded
// by any number of bytes.
void check_stride(const TensorMap& map, int axis) {
  const uint64_t stride = map.strides[axis], below = map.strides[axis - 1];
  check(stride % 16 == 0 && stride < uint64_t{1} << 40,
        "cuda.h requires strides in multiples of 16, below 2^40");
  check(stride / below >= map.extents[axis - 1] && stride % below == 0,
        "cuda.h requires each stride to include the whole axis below it");
}

}  // namespace

CUresult encode_tiled(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank, void* base,
                      const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                      const cuuint32_t* steps, CUtensorMapInterleave interleave,
                      CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                      CUtensorMapFloatOOBfill fill) {
  constexpr uint8_t kBytesOfType[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  // Hidden from the compiler, which would take the alignment of the type for granted.
  const volatile uintptr_t address = reinterpret_cast<uintptr_t>(out);
  check(address % TensorMap::kAlignment == 0, "cuda.h requires a 64-byte aligned CUtensorMap");
  check(type < std::size(kBytesOfType) && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B &&
            interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
            fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        "this type, swizzle, interleave or fill is not modelled");
  check(rank >= 1 && rank <= TensorMap::kMaxRank, "cuda.h requires a rank from 1 to 5");
  check(base && reinterpret_cast<uintptr_t>(base) % 16 == 0,
        "cuda.h requires a 16-byte aligned address");
  TensorMap map = {.magic = TensorMap::kMagic,
                   .rank = uint8_t(rank),
                   .element_bytes = kBytesOfType[type],
                   .swizzle_bytes = uint8_t(swizzle ? 16 << swizzle : 0),
                   .base = static_cast<uint8_t*>(base)};
  for (unsigned axis = 0; axis < rank; ++axis) {
    check(extents[axis] > 0 && extents[axis] <= uint64_t{1} << 32,
          "cuda.h requires extents from 1 to 2^32");
    check(box[axis] > 0 && box[axis] <= 256, "cuda.h requires boxes from 1 to 256");
    check(steps[axis] == 1, "element strides are not modelled");
    map.extents[axis] = extents[axis];
    map.box[axis] = box[axis];
    map.strides[axis] = axis ? strides[axis - 1] : map.element_bytes;
    if (axis) check_stride(map, axis);
  }
  const unsigned line_bytes = box[0] * map.element_bytes;
  check(line_bytes % 16 == 0, "cuda.h requires an inner box in multiples of 16 bytes");
  check(!swizzle || line_bytes <= map.swizzle_bytes,
        "cuda.h requires an inner box within the swizzle's span");
  check(!swizzle || line_bytes == map.swizzle_bytes,
        "an inner box that does not fill the swizzle's span is not modelled");
  *out = {};
  std::memcpy(out->opaque, &map, sizeof(map));
  return CUDA_SUCCESS;
}

}  // namespace executor
