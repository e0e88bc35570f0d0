#include "sm90/ragged/launch.h"

#include <algorithm>

#include "sm90/ragged/kernel.h"

namespace megamoe::ragged {

inline constexpr TileShape kNarrow = {
    .name = "narrow", .rows = 128, .columns = 64, .stages = 8, .halves = 1};
inline constexpr TileShape kSmall = {.name = "small", .rows = 64, .columns = 256, .stages = 5};
inline constexpr TileShape kLarge = {.name = "large", .rows = 128, .columns = 256, .stages = 4};
inline constexpr TileShape kLargeDecoding = decoding(kLarge, 3);

namespace {

constexpr int kMaxSide = 1 << 20, kMaxTiles = 1 << 30;

// TMA reads, and tiles store, 16 bytes at a time.
void require_width(const char* name, int width, int multiple) {
  require(width % multiple == 0, "it needs ", name, " in multiples of ", multiple, ", got ", width);
  require(width <= kMaxSide, "it takes at most ", kMaxSide, " for ", name, ", got ", width);
}

RaggedDot as_dot(const RaggedOuter& problem) {
  const Weights rhs = {.codes = problem.rhs.values,
                       .dtype = problem.rhs.dtype,
                       .columns = problem.groups.num_rows,
                       .depth = problem.rhs.width};
  return {problem.groups, problem.lhs, rhs, false, nullptr, 1, problem.out, problem.out_dtype};
}

// At most, with the smallest tiles.
int64_t count_tiles(const RaggedDot& problem, bool is_outer) {
  const int64_t groups = problem.groups.count;
  const int64_t row_tiles = is_outer ? groups * ceil_div(problem.lhs.width, kBoxSide)
                                     : problem.groups.num_rows / kBoxSide + groups + 1;
  return row_tiles * ceil_div(problem.out_width(), kBoxSide);
}

std::vector<const Variant*> variants_for(const RaggedDot& problem, bool is_outer) {
  const Dtype codes = problem.rhs.dtype;
  require_width("k", problem.lhs.width, 8);
  require_width("n", problem.out_width(), 8);
  require_width("the last axis of the weights", problem.rhs.depth, 128 / bits_of(codes));
  require(problem.groups.count <= kMaxGroups, "it takes at most ", kMaxGroups, " groups, got ",
          problem.groups.count);
  require(count_tiles(problem, is_outer) <= kMaxTiles, "the result is too large");
  const bool decodes = codes != problem.lhs.dtype;
  std::vector<const Variant*> variants = all_variants();
  std::erase_if(variants,
                [&](const Variant* variant) { return variant->tiling.decodes != decodes; });
  return variants;
}

void launch(hw::Stream& stream, const Variant& variant, const RaggedDot& problem, bool is_outer) {
  const RaggedRows& lhs = problem.lhs;
  const uint64_t num_rows = problem.groups.num_rows, row_bytes = lhs.width * bytes_of(lhs.dtype);
  const uint32_t box_rows = is_outer ? kBoxSide : variant.tiling.rows;
  const int matrices = is_outer ? 1 : problem.num_layers * problem.groups.count;
  const hw::Major major = problem.transpose_rhs ? hw::Major::kDepth : hw::Major::kColumns;
  const Feed feed = make_feed({lhs.values, 1, num_rows, row_bytes, box_rows}, lhs.dtype,
                              problem.rhs, matrices, major);
  const int blocks =
      std::min<int64_t>(variant.resident_blocks(stream), count_tiles(problem, is_outer));
  variant.launch(stream, blocks,
                 {problem, feed, is_outer, int(ceil_div(row_bytes, hw::kBoxBytes))});
}

}  // namespace

std::vector<const Variant*> all_variants() {
  return compiled_variants<Variant, Kernel, kNarrow, kSmall, kLarge, kLargeDecoding>();
}

std::vector<const Variant*> variants_for(const RaggedDot& problem) {
  require(!problem.lhs.indices, "it gathers no rows");
  require(!problem.second_lhs.values, "it adds no second product");
  require(!problem.update.low.values, "it adds no update");
  require(!problem.through.up, "it has no activation's gradient");
  const Dtype rows = problem.lhs.dtype, codes = problem.rhs.dtype;
  const bool decodes = is_16_bit(rows) && Decodable::has(codes);
  const bool fp8 = rows == Dtype::kE4m3 && problem.rhs.is_block_fp8() && problem.transpose_rhs;
  if (!decodes && !fp8 && !(is_16_bit(rows) && codes == rows)) throw no_kernel_for({codes, rows});
  require(!decodes || has_decoder(problem.rhs), "it takes e2m1 weights only as MXFP4 or NVFP4");
  return variants_for(problem, false);
}

std::vector<const Variant*> variants_for(const RaggedOuter& problem) {
  require(!problem.lhs.indices && !problem.rhs.indices, "it gathers no rows");
  require(is_16_bit(problem.lhs.dtype), "it has no kernel for ", name_of(problem.lhs.dtype),
          " rows");
  return variants_for(as_dot(problem), true);
}

void preload() {
  for (const Variant* variant : all_variants()) variant->preload();
}

void launch(hw::Stream& stream, const Variant& variant, const RaggedDot& problem) {
  launch(stream, variant, problem, false);
}

void launch(hw::Stream& stream, const Variant& variant, const RaggedOuter& problem) {
  launch(stream, variant, as_dot(problem), true);
}

}  // namespace megamoe::ragged
