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

// In memory.
int height_of(const RaggedRows& rows, const Groups& groups) {
  return rows.indices ? rows.num_tokens : groups.num_rows;
}

RaggedDot as_dot(const RaggedOuter& problem) {
  const Weights rhs = {.codes = problem.rhs.values,
                       .dtype = problem.rhs.dtype,
                       .columns = height_of(problem.rhs, problem.groups),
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

hw::TensorMapSpec in_boxes(const void* values, Dtype dtype, int height, int width, int box_rows) {
  return {values, 1, uint64_t(height), uint64_t(width) * bytes_of(dtype), uint32_t(box_rows)};
}

Params make_params(const Variant& variant, const RaggedDot& problem, bool is_outer) {
  const int num_rows = problem.groups.num_rows, groups = problem.groups.count;
  const int box_rows = is_outer ? kBoxSide : variant.tiling.rows;
  Params params = {problem};
  params.width = problem.out_width(), params.is_outer = is_outer;
  const auto set_term = [&](Term::Place place, const RaggedRows& rows, const Weights& weights) {
    const bool is_update = place == Term::kUpdate;
    const int matrices = is_outer ? 1 : is_update ? groups : problem.num_layers * groups;
    const auto major = is_update || problem.transpose_rhs ? hw::Major::kDepth : hw::Major::kColumns;
    const int height = height_of(rows, problem.groups);
    const hw::TensorMapSpec boxes = in_boxes(rows.values, rows.dtype, height, rows.width, box_rows);
    const int num_steps = ceil_div(boxes.row_bytes, hw::kBoxBytes);
    params.terms[place] = {make_feed(boxes, rows.dtype, weights, matrices, major), num_steps,
                           is_update};
    params.num_steps += num_steps;
    return place;
  };
  params.first_term = params.last_term = set_term(Term::kMain, problem.lhs, problem.rhs);
  if (const RaggedUpdate& update = problem.update; update.low.values) {
    params.first_term = set_term(Term::kUpdate, update.low, update.factors);
  }
  if (problem.second_lhs.values) {
    params.last_term = set_term(Term::kSecond, problem.second_lhs, problem.second_rhs);
  }
  const auto map_of = [&](const void* kept) {
    return hw::make_tensor_map(in_boxes(kept, problem.out_dtype, num_rows, params.width, box_rows));
  };
  if (problem.through.gate) params.gate_map = map_of(problem.through.gate);
  if (problem.through.up) params.up_map = map_of(problem.through.up);
  return params;
}

void start(hw::Stream& stream, const Variant& variant, const Params& params) {
  const int64_t tiles = count_tiles(params, params.is_outer);
  variant.launch(stream, std::min<int64_t>(variant.resident_blocks(stream), tiles), params);
}

}  // namespace

std::vector<const Variant*> all_variants() {
  return compiled_variants<Variant, Kernel, kNarrow, kSmall, kLarge, kLargeDecoding>();
}

std::vector<const Variant*> variants_for(const RaggedDot& problem) {
  const Dtype rows = problem.lhs.dtype, codes = problem.rhs.dtype;
  const bool decodes = is_16_bit(rows) && Decodable::has(codes);
  const bool fp8 = rows == Dtype::kE4m3 && problem.rhs.is_block_fp8() && problem.transpose_rhs;
  if (!decodes && !fp8 && !(is_16_bit(rows) && codes == rows)) throw no_kernel_for({codes, rows});
  require(!decodes || has_decoder(problem.rhs), "it takes e2m1 weights only as MXFP4 or NVFP4");
  require(!fp8 || !problem.lhs.indices, "it gathers only 16-bit rows");
  if (const RaggedRows& low = problem.update.low; low.values) {
    require(is_16_bit(low.dtype), "it has no kernel for an update in ", name_of(low.dtype));
    require_width("an update's rank", low.width, 8);
  }
  std::vector<const Variant*> variants = variants_for(problem, false);
  if (!problem.through.up) return variants;
  require(problem.through.rows != Dtype::kS8, "it does not round an intermediate to int8");
  std::erase_if(variants,
                [](const Variant* each) { return !has_activations(each->tiling.columns); });
  return variants;
}

std::vector<const Variant*> variants_for(const RaggedOuter& problem) {
  require(is_16_bit(problem.lhs.dtype), "it has no kernel for ", name_of(problem.lhs.dtype),
          " rows");
  return variants_for(as_dot(problem), true);
}

void preload() {
  for (const Variant* variant : all_variants()) variant->preload();
}

void launch(hw::Stream& stream, const Variant& variant, const RaggedDot& problem) {
  start(stream, variant, make_params(variant, problem, false));
}

void launch(hw::Stream& stream, const Variant& variant, const RaggedOuter& problem) {
  Params params = make_params(variant, as_dot(problem), true);
  params.outer_rhs = problem.rhs;
  start(stream, variant, params);
}

}  // namespace megamoe::ragged
