// The weight gradient of a grouped product, cut into tiles.
#include <algorithm>

#include "cpu/ops.h"

namespace megamoe::cpu {
namespace {

// A tile copies its part of each operand, which is repaid by its extent along the other. But a long
// group's tile must also keep totals.
std::vector<OuterTile> tiles_of(const RaggedOuter& problem) {
  const int height = problem.lhs.width, width = problem.rhs.width;
  std::vector<OuterTile> tiles;
  for (const Group& group : groups_of(problem.groups)) {
    const bool is_long = group.rows > kOuterDepth;
    const int rows = is_long ? kMaxTileRows : kOuterColumns;
    const int columns = is_long ? 2 * kMaxTileTotals / rows : kOuterColumns;
    for (int row = 0; row < height; row += rows) {
      for (int column = 0; column < width; column += columns) {
        tiles.push_back(
            {group, row, std::min(rows, height - row), column, std::min(columns, width - column)});
      }
    }
  }
  return tiles;
}

}  // namespace

int64_t scratch_bytes(const RaggedOuter& problem) {
  require_widths(problem.lhs.width, problem.rhs.width);
  return 0;
}

void run(const RaggedOuter& problem, const Resources& resources) {
  const InstructionSet& isa = resources.isa;
  const bool in_bf16 = problem.lhs.dtype == Dtype::kBf16 && isa.multiply_bf16_outer;
  const MultiplyOuter multiply = in_bf16 ? isa.multiply_bf16_outer : isa.routines().multiply_outer;
  const std::vector<OuterTile> tiles = tiles_of(problem);
  parallel_for(resources.threads, tiles.size(),
               [&](int index, int) { multiply(problem, tiles[index], own_scratch().data); });
}

}  // namespace megamoe::cpu
