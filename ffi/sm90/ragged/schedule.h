// The tiles, which blocks take in turn. Every warp works out for itself which are its block's.
//
// A tile starts at its group's first row, wherever that is, so no group needs padding. The rows
// past the last group are one more, which has nothing to sum and so is stored as zeros.
#pragma once

#include "sm90/ragged/launch.h"

namespace megamoe::ragged {

// For each group, for the rows past the last, and for the end.
struct GroupTables {
  hw::InShared<int> first_row[kMaxGroups + 2], first_tile[kMaxGroups + 2];
};

// An outer product's tile lies in the result's matrix for its group, and sums the group's rows.
struct GroupTile : Tile {
  int group = 0, first_depth = 0, depth = 0;

  // Of a product that is not outer: its share of the steps, and its matrix.
  DEVICE Tile in(const Term& term) const {
    return {first_row, rows, first_column, term.num_steps, term.is_update ? group : matrix};
  }
};

template <class Tiling>
DEVICE bool is_outer(const Params& params) {
  return !Tiling::kDecodes && params.is_outer;
}

template <class Tiling>
class Schedule {
 public:
  DEVICE Schedule(const Params& params, GroupTables& tables) : params_(params), tables_(tables) {}

  // For one warp. Each lane takes a run of groups.
  DEVICE void fill_tables() {
    const int count = params_.groups.count + 1, run = ceil_div(count, hw::kWarpSize);
    const int begin = min(count, hw::lane_idx() * run), end = min(count, begin + run);
    int own_rows = 0, tiles = 0;
    for (int group = begin; group < end; ++group) own_rows = after(own_rows, group);
    const int first_row = sum_of_lower_lanes(own_rows);
    for (int group = begin, row = first_row; group < end; row = after(row, group++)) {
      tiles += ceil_div(after(row, group) - row, Tiling::kRows);
    }
    tiles = sum_of_lower_lanes(tiles);
    for (int group = begin, row = first_row; group < end; row = after(row, group++)) {
      tables_.first_row[group] = row, tables_.first_tile[group] = tiles;
      tiles += ceil_div(after(row, group) - row, Tiling::kRows);
    }
    if (hw::lane_idx() == hw::kWarpSize - 1) {
      tables_.first_row[count] = params_.groups.num_rows, tables_.first_tile[count] = tiles;
    }
  }

  template <class Body>
  DEVICE void for_each_tile(Body&& body) const {
    const bool outer = is_outer<Tiling>(params_);
    const int count =
        (outer ? params_.groups.count * outer_row_tiles() : row_tiles()) * column_tiles();
#pragma unroll 1
    for (int idx = hw::block_idx(); idx < count; idx += hw::block_count()) {
      body(outer ? outer_tile(idx) : product_tile(idx));
    }
  }

 private:
  static constexpr int kBand = 8;  // Of row tiles

  static constexpr int min(int a, int b) { return a < b ? a : b; }

  // Where a group ends, if it starts at `row`.
  DEVICE int after(int row, int group) const {
    const Groups& groups = params_.groups;
    if (group == groups.count) return groups.num_rows;
    const int size = hw::load_constant(groups.sizes + group);
    return row + min(size > 0 ? size : 0, groups.num_rows - row);
  }

  // It stops at the number of rows, which no count of tiles exceeds either.
  DEVICE int sum_of_lower_lanes(int value) const {
    const auto from_below = [](int own, int distance) {
      const int lower = hw::shuffle(own, (hw::lane_idx() - distance) & (hw::kWarpSize - 1));
      return hw::lane_idx() >= distance ? lower : 0;
    };
#pragma unroll
    for (int distance = 1; distance < hw::kWarpSize; distance *= 2) {
      value = min(value + from_below(value, distance), params_.groups.num_rows);
    }
    return from_below(value, 1);
  }

  DEVICE int column_tiles() const { return ceil_div(params_.width, Tiling::kColumns); }
  DEVICE int row_tiles() const { return tables_.first_tile[params_.groups.count + 1]; }
  DEVICE int outer_row_tiles() const { return ceil_div(params_.lhs.width, Tiling::kRows); }

  DEVICE Cell locate(int idx, int num_row_tiles) const {
    return Raster{num_row_tiles, column_tiles(), kBand, ceil_div(num_row_tiles, kBand)}.cell(idx);
  }

  DEVICE GroupTile product_tile(int idx) const {
    const Cell cell = locate(idx, row_tiles());
    const int group = group_of(cell.row), count = params_.groups.count;
    const int first_row =
        tables_.first_row[group] + (cell.row - tables_.first_tile[group]) * Tiling::kRows;
    const int layer = min(hw::load_constant(params_.layer), params_.num_layers - 1);
    const Tile tile = {.first_row = first_row,
                       .rows = tables_.first_row[group + 1] - first_row,
                       .first_column = cell.column * Tiling::kColumns,
                       .num_steps = group < count ? params_.num_steps : 0,
                       .matrix = (layer < 0 ? 0 : layer) * count + group};
    return {tile, group};
  }

  DEVICE GroupTile outer_tile(int idx) const {
    const int per_group = outer_row_tiles() * column_tiles(), group = idx / per_group;
    const Cell cell = locate(idx - group * per_group, outer_row_tiles());
    const int first_depth = tables_.first_row[group],
              depth = tables_.first_row[group + 1] - first_depth;
    const Tile tile = {.first_row = cell.row * Tiling::kRows,
                       .rows = params_.lhs.width - cell.row * Tiling::kRows,
                       .first_column = cell.column * Tiling::kColumns,
                       .num_steps = ceil_div(depth, kBoxSide)};
    return {tile, group, first_depth, depth};
  }

  // The last group that starts at or before this tile; any others that start there are empty.
  DEVICE int group_of(int row_tile) const {
    int low = 0, high = params_.groups.count + 1;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (tables_.first_tile[middle] <= row_tile ? low : high) = middle;
    }
    return low;
  }

  const Params& params_;
  GroupTables& tables_;
};

}  // namespace megamoe::ragged
