// The order of the tiles. Blocks take tickets, and a ticket names a tile.
//
// A tile waits only for tiles with earlier tickets, which resident blocks already hold, so the
// order cannot deadlock. That holds through the pool too: a tile's rows wait for a place there only
// until an earlier band is done with it. The order is:
//   1. gate-and-up of the shared experts;
//   2. the routed experts, with gate-and-up running `lead` bands ahead of down, so that a down tile
//      seldom waits and finds its rows still in L2. Down tiles are dealt evenly among the others,
//      since their results cross the link;
//   3. down of the shared experts, which fills the time in which the last routed tiles finish.
// A band is `band` row tiles. Within it rows change fastest, so that the blocks that need the same
// weights ask for them at the same time. With adapters, a band's first columns are low tiles, which
// multiply its rows by the adapters' first factors. The epilogues of its other tiles wait for them.
#pragma once

#include "gpu/moe/routing.h"

namespace megamoe::moe {

// The columns of a low tile, which are ranks.
inline constexpr int kLowTileRanks = 2 * kRankMultiple;

struct Tile {
  enum Kind { kNone, kGateUp, kDown } kind;
  bool is_low;  // Then it has the rows of its kind, and no steps.
  int stack;
  int expert;  // Within its stack.
  int matrix;  // The expert's place in its stack of all layers.
  int first_column;
  int row_tile;
  int tile_rows;  // Rows of the whole cluster; the next four are for this block.
  int rows, pool_row, intermediate_row, first_route;
  int num_steps;
};

// A tile's two halves are the same columns of gate and of up, or else neighbouring columns of one
// matrix.
DEVICE bool has_gate(const Layer& layer, Tile::Kind kind) {
  return kind != Tile::kDown && layer.problem.activation.is_gated();
}

template <class Recipe>
DEVICE int tile_width(const Layer& layer, Tile::Kind kind) {
  return has_gate(layer, kind) ? Recipe::kHalfColumns : Recipe::kColumns;
}

// Of all the adapters on one kind of tile.
DEVICE int ranks_of(const ExpertStack& stack, Tile::Kind kind) {
  return kind == Tile::kDown ? stack.down.adapter.rank
                             : stack.gate.adapter.rank + stack.up.adapter.rank;
}

template <class Recipe>
class Schedule {
 public:
  DEVICE Schedule(const Layer& layer, const RoutingTables& tables)
      : layer_(layer), tables_(tables) {}

  DEVICE int low_tiles(int stack, Tile::Kind kind) const {
    return ceil_div<unsigned>(ranks_of(layer_.stack(stack), kind), kLowTileRanks);
  }

  DEVICE int weight_tiles(int stack, Tile::Kind kind) const {
    const int columns =
        kind == Tile::kDown ? layer_.problem.shape.hidden : layer_.stack(stack).intermediate;
    const unsigned halves = ceil_div<unsigned>(columns, Recipe::kHalfColumns);
    return has_gate(layer_, kind) ? halves : ceil_div(halves, 2);
  }

  DEVICE int column_tiles(int stack, Tile::Kind kind) const {
    return low_tiles(stack, kind) + weight_tiles(stack, kind);
  }

  // What `columns_ready` reaches.
  DEVICE int gate_up_tiles(int row_tile) const {
    const int stack = row_tile < first_row_tile(kRouted) ? kShared : kRouted;
    return weight_tiles(stack, Tile::kGateUp) * Recipe::kClusterSize;
  }

  // For any row tile, also past the last.
  DEVICE int first_route_of(int row_tile) const {
    const int expert = expert_of(row_tile);
    const int rows_before = (row_tile - tables_.first_tile[expert]) * Recipe::kClusterRows;
    return min(tables_.first_route[expert] + rows_before, tables_.first_route[expert + 1]);
  }

  DEVICE Tile tile(int ticket, int layer_idx) const {
    const Place place = locate(ticket);
    return place.idx < count(place.stack, place.kind) ? describe(place, layer_idx) : Tile{};
  }

 private:
  // Tile `idx` of one kind of one stack.
  struct Place {
    int stack;
    Tile::Kind kind;
    int idx;
  };

  DEVICE int first_expert(int stack) const {
    return stack == kShared ? 0 : layer_.problem.shape.num_shared;
  }
  DEVICE int first_row_tile(int stack) const { return tables_.first_tile[first_expert(stack)]; }
  DEVICE int row_tiles(int stack) const {
    const int end = first_expert(stack) + layer_.stack(stack).num_experts;
    return tables_.first_tile[end] - first_row_tile(stack);
  }
  DEVICE int count(int stack, Tile::Kind kind) const {
    return row_tiles(stack) * column_tiles(stack, kind);
  }

  DEVICE Place locate(int ticket) const {
    if (ticket < count(kShared, Tile::kGateUp)) return {kShared, Tile::kGateUp, ticket};
    ticket -= count(kShared, Tile::kGateUp);
    const int gate_ups = count(kRouted, Tile::kGateUp);
    const int routed = gate_ups + count(kRouted, Tile::kDown);
    if (ticket >= routed) return {kShared, Tile::kDown, ticket - routed};

    const int band_gate_ups = layer_.band * column_tiles(kRouted, Tile::kGateUp);
    const int band_downs = layer_.band * column_tiles(kRouted, Tile::kDown);
    const int head = min(gate_ups, layer_.lead * band_gate_ups);
    if (ticket < head) return {kRouted, Tile::kGateUp, ticket};

    // Then turns of one band of each. The last turn has what is left of both.
    const int last_turn = (gate_ups - head) / band_gate_ups;
    const int turn = min((ticket - head) / (band_gate_ups + band_downs), last_turn);
    const int in_turn = ticket - head - turn * (band_gate_ups + band_downs);
    const int gate_ups_before = head + turn * band_gate_ups;
    const int gate_ups_in_turn = min(band_gate_ups, gate_ups - gate_ups_before);
    const unsigned mixed = gate_ups_in_turn + band_downs;
    // With no lead, this turn's down tiles need its gate-and-up tiles.
    if (layer_.lead > 0 && unsigned(in_turn) < mixed) {
      const unsigned dealt = unsigned(in_turn) * band_downs, downs_before = dealt / mixed;
      const bool is_down = dealt % mixed + band_downs >= mixed;
      if (is_down) return {kRouted, Tile::kDown, turn * band_downs + int(downs_before)};
      return {kRouted, Tile::kGateUp, gate_ups_before + in_turn - int(downs_before)};
    }
    if (in_turn < gate_ups_in_turn) return {kRouted, Tile::kGateUp, gate_ups_before + in_turn};
    return {kRouted, Tile::kDown, turn * band_downs + in_turn - gate_ups_in_turn};
  }

  DEVICE Tile describe(Place place, int layer_idx) const {
    const auto [stack, kind, idx] = place;
    const int band_tiles = layer_.band * column_tiles(stack, kind);
    const int band_start = idx / band_tiles * layer_.band, in_band = idx % band_tiles;
    const int band_height = min(layer_.band, row_tiles(stack) - band_start);
    const int in_stack = band_start + in_band % band_height;
    const int row_tile = first_row_tile(stack) + in_stack;

    const int expert = expert_of(row_tile);
    const int rows_before = (row_tile - tables_.first_tile[expert]) * Recipe::kClusterRows;
    const int first_route = tables_.first_route[expert] + rows_before;
    const int tile_rows = min(tables_.first_route[expert + 1] - first_route, Recipe::kClusterRows);
    const int column = in_band / band_height, lows = low_tiles(stack, kind);
    const bool is_low = column < lows;
    const Share share =
        is_low ? share_by_rows(column, tile_rows) : share_of(place, column - lows, tile_rows);

    const ExpertStack& experts = layer_.stack(stack);
    const bool is_down = kind == Tile::kDown;
    const int depth = is_down ? experts.intermediate : layer_.problem.shape.hidden;
    const int own_layer = layer_idx < 0 ? 0 : min(layer_idx, experts.num_layers - 1);
    const int pool_row = row_tile * Recipe::kClusterRows % layer_.buffers.pool.capacity;
    return {
        .kind = kind,
        .is_low = is_low,
        .stack = stack,
        .expert = expert - first_expert(stack),
        .matrix = own_layer * experts.num_experts + expert - first_expert(stack),
        .first_column = share.column * (is_low ? kLowTileRanks : tile_width<Recipe>(layer_, kind)),
        .row_tile = row_tile,
        .tile_rows = tile_rows,
        .rows = share.rows,
        .pool_row = pool_row + share.first_row,
        .intermediate_row = in_stack * Recipe::kClusterRows + share.first_row,
        .first_route = first_route + share.first_row,
        .num_steps = is_low || share.is_taken ? 0 : ceil_div(depth, Recipe::kStepDepth)};
  }

  // This block's part of a cluster's tile.
  struct Share {
    int column, first_row, rows;
    bool is_taken;  // By the tile of the column before.
  };

  static DEVICE Share share_by_rows(int column, int tile_rows) {
    const int first_row = min(Recipe::cluster_rank() * Recipe::kRows, tile_rows);
    return {column, first_row, min(tile_rows - first_row, Recipe::kRows)};
  }

  // Where one block holds all the rows, the other takes the next column rather than idle.
  DEVICE Share share_of(Place place, int column, int tile_rows) const {
    if (Recipe::kClusterSize == 1 || tile_rows > Recipe::kRows)
      return share_by_rows(column, tile_rows);
    const int rank = Recipe::cluster_rank();
    if (column % 2) return {.column = column, .is_taken = true};
    return {column + rank, 0,
            column + rank < weight_tiles(place.stack, place.kind) ? tile_rows : 0};
  }

  // The last expert that starts at or before this tile; any others that start there are empty.
  DEVICE int expert_of(int row_tile) const {
    int low = 0, high = layer_.num_all_experts();
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (tables_.first_tile[middle] <= row_tile ? low : high) = middle;
    }
    return low;
  }

  const Layer& layer_;
  const RoutingTables& tables_;
};

}  // namespace megamoe::moe
