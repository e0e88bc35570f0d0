// `Product`: all that one type of codes on one instruction set adds to the kernel.
#pragma once

#include <cstdint>

#include "common/weights.h"

namespace megamoe::cpu {

struct Area;
struct Prefetcher;
struct Product;
struct Submatrix;

inline constexpr int kCacheLine = 64;

// Into the L1 cache. They need not lie inside the array.
[[gnu::always_inline]] inline void prefetch(const void* array, int64_t offset, int bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(array) + offset;
  for (int i = 0; i < bytes; i += kCacheLine)
    __builtin_prefetch(reinterpret_cast<void*>(start + i));
}

// Where a block has a number for each span, the whole block's is followed by those of its halves
// and then its quarters.
inline constexpr int kBlockSpans = 7;
constexpr int first_of_span(int span) { return kScaleBlock / span - 1; }

struct alignas(kCacheLine) BlockHead {
  float scale;
  // What each span's sum starts from, if the weights have an offset that it must cancel.
  int32_t starts[kBlockSpans];
  float sums[kBlockSpans];  // Of each span's channels, scaled, if the rows have them.
};

// 128 channels of one row, rounded to its dtype, in the type and the order that a product
// multiplies.
template <class Operand>
struct RowBlock : BlockHead {
  Operand operands[kScaleBlock];
};

struct Rows {
  const Product* product;  // The one that can read them.
  void* blocks;            // [ceil(width / 128), count]
  int count;
  bool have_sums = false;  // As those must that meet zero points.

  template <class Operand>
  [[gnu::always_inline]] RowBlock<Operand>& at(int block_idx, int row) const {
    return static_cast<RowBlock<Operand>*>(blocks)[int64_t{block_idx} * count + row];
  }
};

// Some of them, in any order.
struct ChosenRows {
  Rows all;
  const int32_t* indices;  // [count]
  int count;
};

// Sums of products in float32, [rows, columns].
struct Totals {
  float* data;
  int64_t stride;

  float* operator[](int row) const { return data + row * stride; }
};

inline constexpr int kPanelVectors = 4;
inline constexpr int kWidestPanel = 64;  // In columns, at any width of vector.

// The weights of four vectors of columns, in one block of the depth. A lane is a column, and a pack
// is the 32 bits of consecutive codes that fill a lane.
struct Panel {
  void* packs;  // [depth / codes in a pack, kPanelVectors] vectors, after room to decode them
  const float* scales;  // [ceil(depth / span), kPanelVectors] vectors
  int block_idx;
  int columns;  // The totals of any others are left undefined.
  int depth;    // A multiple of `depth_multiple`.
  int span;     // The depth over which neither the weights' nor the rows' scale changes.
};

// How a panel's codes are packed, and what then makes them the codes that a product takes.
struct Preparation {
  bool split_packs;
  void* (*dequantize)(const Weights&, const Area&, void* packs) = nullptr;
};

// See vector/streams.h. With more rows, it is quicker to transpose the weights once, into panels.
inline constexpr int kColumnStreams = 4, kMostStreamRows = 2;

struct Product {
  int row_block_bytes;
  // Whether each 16 bytes of a panel hold the first halves of four packs, and then the second
  // halves.
  bool split_packs;
  // With this many rows or more, multiplying takes long enough to do all the prefetching.
  int busy_rows;
  bool takes_bf16_in_order;  // Then a block of such rows can be stored by copying it.
  // Takes 128 values that the rows' dtype holds.
  void (*store_block)(const Rows&, int block_idx, int row, const float* values, float scale);
  // Adds to the totals. Also advances the prefetcher by the bytes of the panel's codes, or with
  // fewer than `busy_rows` by half of them.
  void (*multiply)(const Panel&, const ChosenRows&, Totals, Prefetcher&);
  // For other codes, whose scales cannot be applied to sums. Only if its own are bf16 or f32.
  Preparation (*dequantizing)(Dtype codes);
  // Only for bytes: adds whole blocks of the depth to the totals, for up to `kMostStreamRows`.
  // NVFP4's short groups never meet a product of bytes.
  void (*stream)(const ChosenRows&, const Submatrix&, const Submatrix& next, Totals) = nullptr;
  // For a unit of the processor that a thread must set up before it multiplies, and then release.
  void (*acquire)() = nullptr;
  void (*release)() = nullptr;
};

// Whether the scales have a geometry that a `Panel` can hold.
constexpr bool scales_apply_to_sums(const Weights& matrix) {
  return !matrix.scales || (matrix.group >= kNvfp4Group &&
                            (matrix.block_columns == 1 || matrix.block_columns >= kScaleBlock));
}

}  // namespace megamoe::cpu
