// Brings the operands of a grouped product's tiles into the ring of stages.
#pragma once

#include "sm90/pipeline.h"
#include "sm90/products/block_scaled.h"
#include "sm90/ragged/activation_epilogue.h"
#include "sm90/ragged/lines.h"
#include "sm90/ragged/schedule.h"

namespace megamoe::ragged {

// For the main loop: the scales of FP8 rows and weights. With other operands it is idle.
template <class Tiling>
class ScaleSource {
 public:
  using Staged = typename BlockScaleSource<Tiling::kRows>::Staged;

  DEVICE ScaleSource(const Params& params, const Term& term, const Tile& tile)
      : steps_(tile.num_steps) {
    if (term.feed.row_dtype != Dtype::kE4m3) return;
    rows_ = params.lhs.scales + int64_t{tile.first_row + hw::lane_idx()} * steps_;
    rows_left_ = tile.rows - hw::lane_idx();
    // A half past the edge loads as zeros and is never stored, so any scale will do for it.
    const int column = tile.first_column + hw::lane_idx() * Tiling::kHalfColumns;
    const int64_t block = int64_t{tile.matrix} * ceil_div(params.width, kScaleBlock) +
                          (column < params.width ? column / kScaleBlock : 0);
    half_ = static_cast<const float*>(params.rhs.scales) + block * steps_;
  }

  // A group may start at any row, so the rows' scales come one at a time.
  DEVICE void fetch(Staged& staged) {
    if (!rows_) return;
#pragma unroll
    for (int row = 0; row < Tiling::kRows; row += hw::kWarpSize) {
      if (row < rows_left_)
        hw::copy_async<4>(staged.rows + row + hw::lane_idx(), rows_ + row * steps_);
    }
    if (hw::lane_idx() < 2) hw::copy_async<4>(staged.halves + hw::lane_idx(), half_);
    ++rows_, ++half_;
  }

 private:
  const float *rows_ = nullptr, *half_ = nullptr;
  int steps_, rows_left_ = 0;
};

template <class Tiling>
class Loader {
 public:
  using Pipeline = megamoe::Pipeline<Tiling, ScaleSource<Tiling>, GroupTables>;

  DEVICE Loader(const Params& params, typename Pipeline::Shared& shared, const Pipeline& pipeline)
      : params_(params), shared_(shared), pipeline_(pipeline) {}

  // For the loader warp.
  DEVICE void load(const GroupTile& tile) {
    if (needs_copies()) return;
    for_each_term(tile, [&](const Term& term) {
      const Tile part = tile.in(term);
      pipeline_.load(term.feed, part, {params_, term, part}, {true, !term.is_update});
    });
    prefetch_for_epilogue(tile);
  }

  // For the three warps beside it, which take its place where any row needs cp.async.
  DEVICE void copy_tiles(int idx, const Schedule<Tiling>& schedule) {
    if (!needs_copies()) return;
    steps_to_pass_ = idx;
    if (is_outer<Tiling>(params_))
      return schedule.for_each_tile([&](const GroupTile& tile) { load_outer(tile); });
    schedule.for_each_tile([&](const GroupTile& tile) {
      for_each_term(tile, [&](const Term& term) { load_gathered(term, tile.in(term)); });
      if (steps_to_pass_ == 0) prefetch_for_epilogue(tile);
    });
  }

  // For the decoders. The format is always the main term's, whose fields cost no registers.
  DEVICE void decode(const GroupTile& tile) {
    for_each_term(tile, [&](const Term& term) {
      if (term.is_update) return pipeline_.decode_nothing(term.num_steps);
      pipeline_.template decode<Grain::kAlongLines>(main_feed(), term.feed.weights, tile.in(term));
    });
  }

 private:
  static constexpr int kCopiers = 3;
  static_assert(kCopiers <= Tiling::kStages);

  DEVICE const Feed& main_feed() const { return params_.terms[Term::kMain].feed; }
  DEVICE bool needs_copies() const { return is_outer<Tiling>(params_) || params_.lhs.indices; }

  // The rows past the last group have none.
  template <class Body>
  DEVICE void for_each_term(const GroupTile& tile, Body&& body) const {
    if (tile.num_steps == 0) return;
#pragma unroll 1
    for (int idx = params_.first_term; idx <= params_.last_term; ++idx) body(params_.terms[idx]);
  }

  template <class Body>
  DEVICE void for_own_steps(int num_steps, Body&& body) {
#pragma unroll 1
    for (int step = 0; step < num_steps; ++step, --steps_to_pass_) {
      if (steps_to_pass_ > 0) {
        pipeline_.loop.pass();
      } else {
        body(step);
        steps_to_pass_ = kCopiers;
      }
    }
  }

  DEVICE void load_gathered(const Term& term, const Tile& tile) {
    const Route route = {.loads_rows = term.is_update, .decodes_weights = !term.is_update};
    const Lines<Tiling::kRows> lines(params_.lhs, tile.first_row, tile.rows);
    for_own_steps(tile.num_steps, [&](int step) {
      pipeline_.loop.load_with_copies(
          [&](int idx, hw::Barrier& filled) {
            pipeline_.start_step(term.feed, tile, route, step, idx, filled);
          },
          [&](Stage<Tiling>& stage) {
            if (!route.loads_rows) lines.template copy<1>(stage.rows, step * kBoxSide);
          });
    });
  }

  // Both operands come in square boxes. Rows of the next group must not be summed, and may hold
  // NaN, so a short last step is copied as gathered rows are.
  DEVICE void load_outer(const GroupTile& tile) {
    for_own_steps(tile.num_steps, [&](int step) {
      const int first = tile.first_depth + step * kBoxSide, count = tile.depth - step * kBoxSide;
      const bool copies_lhs = count < kBoxSide || params_.lhs.indices;
      const bool copies_rhs = count < kBoxSide || params_.outer_rhs.indices;
      const Lines<kBoxSide> lhs(params_.lhs, first, count), rhs(params_.outer_rhs, first, count);
      pipeline_.loop.load_with_copies(
          [&](int idx, hw::Barrier& filled) {
            start_outer_boxes(tile, first, !copies_lhs, !copies_rhs, shared_.stages[idx], filled);
          },
          [&](Stage<Tiling>& stage) {
            constexpr int kColumnBoxes = Tiling::kColumns / kBoxSide;
            if (copies_lhs) lhs.template copy<Tiling::kMathGroups>(stage.rows, tile.first_row);
            if (copies_rhs) rhs.template copy<kColumnBoxes>(stage.weights, tile.first_column);
          });
    });
  }

  DEVICE void start_outer_boxes(const Tile& tile, int depth, bool of_lhs, bool of_rhs,
                                Stage<Tiling>& stage, hw::Barrier& filled) const {
    const Feed& feed = main_feed();
    hw::arrive_expecting(filled, of_lhs * sizeof(stage.rows) + of_rhs * sizeof(stage.weights));
#pragma unroll
    for (int box = 0; box < Tiling::kMathGroups && of_lhs; ++box) {
      const hw::BoxOrigin origin = {2 * (tile.first_row + box * kBoxSide), depth, 0};
      hw::tma_load(stage.rows[0] + box * kBoxSide * hw::kBoxBytes, feed.rows_map, origin, filled);
    }
    if (of_rhs) Pipeline::start_weights(feed, stage.weights, tile, depth, filled);
  }

  // With the tile's last step on its way, the math warps have a ring of stages left to multiply.
  DEVICE void prefetch_for_epilogue(const Tile& tile) const {
    if (!ends_in_activation<Tiling>(params_) || tile.num_steps == 0) return;
    if (hw::elect_one()) prefetch_activation_inputs<Tiling>(params_, tile);
  }

  const Params& params_;
  typename Pipeline::Shared& shared_;
  Pipeline pipeline_;      // A reference to the kernel's would put that in local memory.
  int steps_to_pass_ = 0;  // For a copier: ahead of its next own one
};

}  // namespace megamoe::ragged
