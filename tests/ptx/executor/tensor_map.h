// What the mock driver keeps in a CUtensorMap, whose real content is opaque.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace executor {

struct TensorMap {
  static constexpr uint32_t kMagic = 0x7e450a11;
  static constexpr int kMaxRank = 5, kAlignment = 64;

  uint32_t magic;
  uint8_t rank, element_bytes, swizzle_bytes;
  uint8_t* base;
  uint64_t extents[kMaxRank], strides[kMaxRank];
  uint16_t box[kMaxRank];
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

// Stands in for cuTensorMapEncodeTiled. It throws a Fault that names the rule which a call breaks.
CUresult encode_tiled(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank, void* base,
                      const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                      const cuuint32_t* steps, CUtensorMapInterleave interleave,
                      CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                      CUtensorMapFloatOOBfill fill);

}  // namespace executor
