// Types that the two hardware layers share: ffi/sm90/cuda for a GPU, ffi/interpret for a host.
// Kernels include "hardware.h", and the build's include path picks the layer.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/dtype.h"

namespace megamoe::hw {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;
inline constexpr int kMaxSharedBytes = 232448;

// Who may be on the other side of a release or an acquire.
enum class Scope { kGpu, kSystem };

// N values that move in one instruction.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T at[N];
};
using Bytes16 = Vector<uint32_t, 4>;

// An mbarrier in shared memory.
struct Barrier {
  uint64_t state;
};

// A dense array [matrices, rows, row_bytes] that TMA reads in boxes of box_rows x box_bytes. Boxes
// of 128 bytes land with the 128-byte swizzle, and narrower ones as they are. What lies outside the
// array reads as zero. The strides follow from the extents, so they keep cuda.h's rule that each
// spans the whole of the axis before it.
inline constexpr int kBoxBytes = 128;
struct TensorMapSpec {
  const void* data;
  uint64_t matrices, rows, row_bytes;
  uint32_t box_rows, box_bytes = kBoxBytes;

  uint64_t matrix_stride() const { return rows * row_bytes; }
  bool swizzled() const { return box_bytes == kBoxBytes; }
};

// Where a box starts.
struct BoxOrigin {
  int byte, row, matrix;
};

// Which axis of an operand is contiguous in shared memory. Only 16-bit ones may choose the other.
enum class Major { kDepth, kColumns };

template <Dtype kOperand>
using Accumulator = std::conditional_t<kOperand == Dtype::kS8, int32_t, float>;

}  // namespace megamoe::hw
