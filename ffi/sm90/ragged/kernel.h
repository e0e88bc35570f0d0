// The three grouped products, in one persistent launch each. docs/ragged_dot.md has the method.
#pragma once

#include "sm90/pipeline.h"
#include "sm90/products/block_scaled.h"
#include "sm90/products/unscaled.h"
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
class Kernel {
  using Pipeline = megamoe::Pipeline<Tiling, ScaleSource<Tiling>, GroupTables>;
  using Totals = typename Tiling::Totals;
  friend Pipeline;

  // The warps beside the loader. They take its place where any row needs cp.async.
  static constexpr int kCopiers = 3;
  static_assert(kCopiers <= Tiling::kStages);

 public:
  static constexpr int kThreads = Tiling::kThreads, kClusterSize = 1;
  using Params = ragged::Params;
  using Shared = typename Pipeline::Shared;
  static bool blocks_meet(const Params&) { return false; }

  static DEVICE void run(const Params& params, Shared& shared) {
    Kernel kernel(params, shared);
    kernel.pipeline_.run(kernel);
  }

 private:
  DEVICE Kernel(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  DEVICE void init_barriers() {}

  DEVICE void prepare() {
    if (pipeline_.warp == Pipeline::kLoaderWarp) schedule_.fill_tables();
  }

  template <class Body>
  DEVICE void for_each_tile(Body&& body) const {
    schedule_.for_each_tile(body);
  }

  // The rows past the last group have none.
  template <class Body>
  DEVICE void for_each_term(const GroupTile& tile, Body&& body) const {
    if (tile.num_steps == 0) return;
#pragma unroll 1
    for (int idx = params_.first_term; idx <= params_.last_term; ++idx) body(params_.terms[idx]);
  }

  DEVICE const Feed& main_feed() const { return params_.terms[Term::kMain].feed; }
  DEVICE bool is_outer() const { return !Tiling::kDecodes && params_.is_outer; }
  DEVICE bool needs_copies() const { return is_outer() || params_.lhs.indices; }
  DEVICE bool ends_in_activation() const {
    return has_activations(Tiling::kColumns) && params_.through.up;
  }

  // Loading

  DEVICE void load(const GroupTile& tile) {
    if (needs_copies()) return;
    for_each_term(tile, [&](const Term& term) {
      const Tile part = tile.in(term);
      pipeline_.load(term.feed, part, {params_, term, part}, {true, !term.is_update});
    });
    prefetch_for_epilogue(tile);
  }

  DEVICE void assist(int idx) {
    if (!needs_copies()) return;
    steps_to_pass_ = idx;
    if (is_outer()) return for_each_tile([&](const GroupTile& tile) { load_outer(tile); });
    for_each_tile([&](const GroupTile& tile) {
      for_each_term(tile, [&](const Term& term) { load_gathered(term, tile.in(term)); });
      if (steps_to_pass_ == 0) prefetch_for_epilogue(tile);
    });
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
    if (!ends_in_activation() || tile.num_steps == 0) return;
    if (hw::elect_one()) prefetch_activation_inputs<Tiling>(params_, tile);
  }

  // The format is always the main term's, whose fields then cost no registers.
  DEVICE void decode(const GroupTile& tile) {
    for_each_term(tile, [&](const Term& term) {
      if (term.is_update) return pipeline_.decode_nothing(term.num_steps);
      pipeline_.template decode<Grain::kAlongLines>(main_feed(), term.feed.weights, tile.in(term));
    });
  }

  // Multiplying

  DEVICE void multiply_tiles() {
    for_each_tile([&](const GroupTile& tile) {
      if (!pipeline_.warpgroup_has_rows(tile)) return pipeline_.loop.skip(tile.num_steps);
      Totals totals = {};
      if (tile.num_steps > 0) sum_terms(tile, totals);
      if (pipeline_.warp_has_rows(tile)) finish(tile, totals);
    });
  }

  // wgmma cannot scale what it adds. So the totals are kept in units of the present term's factor.
  DEVICE void sum_terms(const GroupTile& tile, Totals& totals) {
    float unit = factor_of(params_.first_term, tile);
#pragma unroll 1
    for (int idx = params_.first_term; idx <= params_.last_term; ++idx) {
      const Term& term = params_.terms[idx];
      const int num_steps = is_outer() ? tile.num_steps : term.num_steps;
      if (num_steps < 1) return;  // Never, but unless ptxas sees that, it serialises the wgmmas.
      with_product(term.feed, [&](auto product) {
        pipeline_.loop.add(product, totals, num_steps, pipeline_.warp);
      });
      const float next =
          idx < params_.last_term ? not_far_below(unit, factor_of(idx + 1, tile)) : 1;
      if (next != unit) scale(totals, next == 1 ? unit : unit * hw::fast_reciprocal(next));
      unit = next;
    }
  }

  // An update's scale, or NVFP4's outer one.
  DEVICE float factor_of(int idx, const Tile& tile) const {
    const Term& term = params_.terms[idx];
    if (term.is_update) return params_.update.scale;
    const float* outer_scales = term.feed.weights.outer_scales;
    return Tiling::kDecodes && outer_scales ? hw::load_constant(outer_scales + tile.matrix) : 1;
  }

  // The factor of a matrix of zeros is zero or tiny, and as a unit it would make the totals
  // overflow. A term that is so much smaller than the last has no effect on their sum.
  static DEVICE float not_far_below(float unit, float factor) {
    const float least = hw::max_nan(fabsf(unit) * 0x1p-64f, 0x1p-126f);
    return fabsf(factor) < least ? least : factor;
  }

  static DEVICE void scale(Totals& totals, float factor) {
#pragma unroll
    for (auto& half : totals) {
#pragma unroll
      for (float& total : half) total *= factor;
    }
  }

  template <class Body>
  DEVICE void with_product(const Feed& feed, Body&& body) const {
    using enum hw::Major;
    if constexpr (!Tiling::kDecodes) {
      if (feed.row_dtype == Dtype::kE4m3) return body(BlockScaled<>{});
    }
    with_16_bit(feed.row_dtype, [&](auto type) {
      constexpr Dtype kType = decltype(type)::value;
      if constexpr (!Tiling::kDecodes) {
        if (params_.is_outer) return body(Unscaled<kType, kColumns, kColumns>{});
      }
      with_either<kDepth, kColumns>(feed.major, [&](auto major) {
        body(Unscaled<kType, decltype(major)::value, kDepth, kWgmmaParts<Tiling>>{});
      });
    });
  }

  DEVICE void finish(const GroupTile& tile, const Totals& totals) {
    if constexpr (has_activations(Tiling::kColumns)) {
      if (ends_in_activation()) {
        return with_16_bit(params_.out_dtype, [&](auto type) {
          using Epilogue = ActivationEpilogue<Tiling, decltype(type)::value>;
          Epilogue(params_, tile, pipeline_.warp, shared_.staging[pipeline_.warp]).run(totals);
        });
      }
    }
    const int64_t rows_above = is_outer() ? int64_t{tile.group} * params_.lhs.width : 0;
    const int64_t bytes_above = rows_above * params_.width * bytes_of(params_.out_dtype);
    uint8_t* matrix = static_cast<uint8_t*>(params_.out) + bytes_above;
    pipeline_.store(tile, totals, matrix, params_.out_dtype, params_.width);
  }

  const Params& params_;
  Shared& shared_;
  Pipeline pipeline_{shared_};
  Schedule<Tiling> schedule_{params_, shared_.own};
  int steps_to_pass_ = 0;  // For a copier: ahead of its next own one
};

}  // namespace megamoe::ragged
