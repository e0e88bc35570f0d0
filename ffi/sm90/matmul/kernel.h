// A matrix product and, with a workspace, its all-reduce or reduce-scatter, in one persistent
// launch. docs/internals/matmul.md explains it.
//
// Beside the pipeline's roles, it has these:
//   announcer   tells all ranks of finished tiles, so that no math warp stalls on a fence
//   reducers    sum this rank's rows over the ranks, while later tiles are multiplied
#pragma once

#include "sm90/matmul/epilogue.h"
#include "sm90/matmul/products.h"
#include "sm90/matmul/reducer.h"
#include "sm90/matmul/scales.h"

namespace megamoe::matmul {

template <class Tiling>
class Kernel {
  static constexpr int kReducers = 2, kQueuedTiles = 2;
  // As many as the ring leaves room for.
  static constexpr int kStagedLoads = Tiling::kDecodes ? 0 : 6;

  struct Own {
    std::array<StagedLoad, kReducers * kStagedLoads> loads;
    hw::Barrier tile_stored[kQueuedTiles], tile_announced[kQueuedTiles];
  };
  using Pipeline = megamoe::Pipeline<Tiling, ScaleSource<Tiling>, Own>;
  using Totals = typename Tiling::Totals;
  friend Pipeline;

 public:
  static constexpr int kThreads = Tiling::kThreads, kClusterSize = Tiling::kClusterSize;
  using Params = matmul::Params;
  using Shared = typename Pipeline::Shared;
  static bool blocks_meet(const Params& params) { return params.has_peers(); }

  static DEVICE void run(const Params& params, Shared& shared) {
    Kernel kernel(params, shared);
    kernel.pipeline_.run(kernel);
  }

 private:
  DEVICE Kernel(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  DEVICE void init_barriers() {
    for (int i = 0; i < kQueuedTiles; ++i) {
      hw::init(shared_.own.tile_stored[i], Tiling::kMathWarps);
      hw::init(shared_.own.tile_announced[i], 1);
    }
  }

  DEVICE void prepare() {
    if (params_.scaling != Scaling::kNever) ScaleSource<Tiling>::set_to_one(shared_.loop.scales);
    if (!params_.has_peers()) return;
    if (hw::block_idx() == 0 && hw::thread_idx() == 0) hw::store(params_.counters, Counters{});
    hw::sync_grid();
  }

  template <class Body>
  DEVICE void for_each_tile(Body&& body) const {
    matmul::for_each_tile<Tiling>(params_, body);
  }

  DEVICE void load(const Tile& tile) { pipeline_.load(params_.feed, tile, {params_, tile}); }

  DEVICE void decode(const Tile& tile) {
    const Feed& feed = params_.feed;
    pipeline_.template decode<Grain::kNone, Grain::kAlongLines, Grain::kAcrossLines>(
        feed, feed.weights, tile);
  }

  DEVICE void assist(int idx) {
    if (!params_.has_peers()) return;
    if (idx == 0) return announce_tiles();
    reduce<kStagedLoads>(shared_.own.loads.data() + (idx - 1) * kStagedLoads);
  }

  // At the end, the math warps help the reducers.
  DEVICE void multiply_tiles() {
    enum { kNotAsked, kFree, kNotFree } target = params_.has_peers() ? kNotAsked : kFree;
    Ring<kQueuedTiles> queue;
    for_each_tile([&](const Tile& tile) {
      if (pipeline_.warpgroup_has_rows(tile)) {
        Totals totals;
        multiply(totals);
        // Until the ranks have met, one of them may still be reading the last call's tiles.
        if (target == kNotAsked) target = ranks_have_met(params_) ? kFree : kNotFree;
        if (target == kFree && pipeline_.warp_has_rows(tile)) finish(tile, totals);
      } else {
        pipeline_.loop.skip(tile.num_steps);
      }
      if (!params_.has_peers()) return;
      hw::wait(shared_.own.tile_announced[queue.idx], queue.freed());
      hw::sync_warp();
      if (hw::elect_one()) hw::arrive(shared_.own.tile_stored[queue.idx]);
      queue.advance();
    });
    if (params_.has_peers()) reduce<0>(nullptr);
  }

  DEVICE void multiply(Totals& totals) {
    if (params_.problem.x_dtype == Dtype::kS8) return multiply_integers(totals);
    with_float_product<Tiling>(params_, [&](auto product) {
      pipeline_.loop.multiply(product, totals, params_.num_steps, pipeline_.warp);
    });
  }

  DEVICE void multiply_integers(Totals& totals) {
    using Product = Unscaled<Dtype::kS8, hw::Major::kDepth, hw::Major::kDepth, kWgmmaParts<Tiling>>;
    int32_t sums[Tiling::kHalves][Tiling::kHalfValues];
    pipeline_.loop.multiply(Product{}, sums, params_.num_steps, pipeline_.warp);
#pragma unroll
    for (int half = 0; half < Tiling::kHalves; ++half) {
#pragma unroll
      for (int i = 0; i < Tiling::kHalfValues; ++i) totals[half][i] = float(sums[half][i]);
    }
  }

  DEVICE void finish(const Tile& tile, Totals& totals) {
    const Cell first = {tile.first_row + pipeline_.warp * kWarpRows, tile.first_column};
    Epilogue(params_.problem, totals, first).run();
    const Peers& peers = params_.peers;
    // Each rank begins with another peer, and ends with itself.
#pragma unroll 1
    for (int ahead = params_.pushes() ? peers.size - 1 : 0; ahead >= 0; --ahead) {
      const int peer = peers.rank + ahead - (peers.rank + ahead < peers.size ? 0 : peers.size);
      uint8_t* target = ahead ? peers.on(peer, params_.target) : params_.target;
      pipeline_.store(tile, totals, target, params_.target_dtype, params_.problem.n);
    }
  }

  // The math warps' arrivals order their stores before these releases, which pass them on.
  DEVICE void announce_tiles() {
    // A call's only meeting. It closes the call before, and the first tiles hide its latency.
    if (hw::block_idx() == 0)
      exchange_arrivals(params_.peers, kClosing, &params_.counters->meeting);
    hw::sync_warp();
    const bool met = ranks_have_met(params_);
    const uint32_t round = current_round(params_.peers);
    Ring<kQueuedTiles> queue;
    for_each_tile([&](const Tile& tile) {
      hw::wait(shared_.own.tile_stored[queue.idx], queue.filled());
      if (hw::elect_one()) hw::arrive(shared_.own.tile_announced[queue.idx]);
      queue.advance();
      if (!met || tile.rows <= 0) return;
      raise_everywhere(params_.peers,
                       tile_flags<Tiling>(params_, tile.first_row, tile.first_column), round);
    });
  }

  template <int kStaged>
  DEVICE void reduce(StagedLoad* staged) {
    Reducer<Tiling, kStaged>(params_, staged).run(kReducers * hw::block_count());
  }

  const Params& params_;
  Shared& shared_;
  Pipeline pipeline_{shared_};
};

}  // namespace megamoe::matmul
