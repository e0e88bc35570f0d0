// Plans, on the host, the order in which tiles are multiplied and pieces are summed.
#pragma once

#include <algorithm>

#include "sm90/matmul/params.h"

namespace megamoe::matmul {

// The rows of a band by default. A wave of large tiles is then about square.
inline constexpr int kBandRows = 2048;
// Pieces are one row high until there are about as many as a GPU has warps to sum them.
inline constexpr int kManyPieces = 1024, kMaxPieceRows = 4;

// For tiles of `rows` x `columns`. A `band` of 0 asks for the default.
inline void order_tiles(Params& params, int rows, int columns, int num_ranks, int64_t band) {
  const Problem& problem = params.problem;
  const int row_tiles = ceil_div(problem.m, rows);
  // Tiles that are left over come last, which would hold up an owner that has further runs.
  const int run = problem.scatter_run;
  const bool takes_turns = run >= rows && (run % rows == 0 || run == problem.m / num_ranks);
  params.interleave = takes_turns ? num_ranks : 1;
  if (band <= 0) band = round_up(kBandRows / rows, params.interleave);
  const int height = std::min<int64_t>(band, row_tiles);
  params.tiles = {row_tiles, ceil_div(problem.n, columns), height, ceil_div(row_tiles, height)};
}

// Pieces follow the order of the tiles, so that a reducer finds its tiles just finished.
inline Ownership plan_ownership(const Params& params, int tile_rows, const Peers& peers) {
  const Problem& problem = params.problem;
  const int num_ranks = peers.size;
  const bool few_rows = num_ranks == 1 || problem.m <= kOneShotRows / num_ranks;
  const Ownership::Kind kind = problem.scatter_run ? Ownership::kScatter
                               : few_rows          ? Ownership::kOneShot
                                                   : Ownership::kTwoShot;
  const int owners = kind == Ownership::kOneShot ? 1 : num_ranks;
  const int own_rows = ceil_div(problem.m, owners), columns = ceil_div(problem.n, kPieceColumns);
  const int piece_rows = std::clamp(own_rows * columns / kManyPieces, 1, kMaxPieceRows);
  const int run = problem.scatter_run ? problem.scatter_run : piece_rows;
  const int first_row = params.interleave > 1 ? -(peers.rank * run % tile_rows) : 0;
  const int strips = ceil_div(own_rows - first_row, piece_rows);
  const int band = std::clamp(params.tiles.band * tile_rows / owners / piece_rows, 1, strips);
  const int bands = std::min(ceil_div(strips, band), params.tiles.bands);
  return {kind, owners, run, piece_rows, first_row, {strips, columns, band, bands}};
}

}  // namespace megamoe::matmul
