// The three grouped products, in one persistent launch each. See docs/internals/matmul.md.
#pragma once

#include "sm90/products/unscaled.h"
#include "sm90/ragged/loader.h"

namespace megamoe::ragged {

template <class Tiling>
class Kernel {
  using Pipeline = megamoe::Pipeline<Tiling, ScaleSource<Tiling>, GroupTables>;
  using Totals = typename Tiling::Totals;
  friend Pipeline;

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

  DEVICE void load(const GroupTile& tile) { loader_.load(tile); }
  DEVICE void assist(int idx) { loader_.copy_tiles(idx, schedule_); }
  DEVICE void decode(const GroupTile& tile) { loader_.decode(tile); }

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
      const int num_steps = is_outer<Tiling>(params_) ? tile.num_steps : term.num_steps;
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
    const float least = hw::max_nan(fabsf(unit) * 0x1p-48f, 0x1p-126f);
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
      if (ends_in_activation<Tiling>(params_)) {
        return with_16_bit(params_.out_dtype, [&](auto type) {
          using Epilogue = ActivationEpilogue<Tiling, decltype(type)::value>;
          Epilogue(params_, tile, pipeline_.warp, shared_.staging[pipeline_.warp]).run(totals);
        });
      }
    }
    const int64_t rows_above =
        is_outer<Tiling>(params_) ? int64_t{tile.group} * params_.lhs.width : 0;
    const int64_t bytes_above = rows_above * params_.width * bytes_of(params_.out_dtype);
    uint8_t* matrix = static_cast<uint8_t*>(params_.out) + bytes_above;
    pipeline_.store(tile, totals, matrix, params_.out_dtype, params_.width);
  }

  const Params& params_;
  Shared& shared_;
  Pipeline pipeline_{shared_};
  Schedule<Tiling> schedule_{params_, shared_.own};
  Loader<Tiling> loader_{params_, shared_, pipeline_};
};

}  // namespace megamoe::ragged
