// The whole expert layer in one persistent launch. docs/internals/architecture.md draws it.
//
// All warps publish the tokens and route the slots. Then they take their roles:
//   math warpgroups   multiply tiles and run their epilogues; at the end they combine
//   loader            takes tickets, waits for each tile's rows, and feeds the main loop
//   announcer         tells other blocks of finished tiles, so that no math warp stalls on a fence
//   dispatchers       pull rows into the pool, ahead of the tiles; then zero the unused kept rows
#pragma once

#include "gpu/moe/activations.h"
#include "gpu/moe/combine.h"
#include "gpu/moe/dispatch.h"
#include "sm90/moe/adapters.h"
#include "sm90/moe/launch.h"
#include "sm90/moe/low_tile.h"
#include "sm90/moe/recipe.h"
#include "sm90/moe/row_epilogue.h"
#include "sm90/moe/transposing_epilogue.h"

namespace megamoe::moe {

// recipe.h says what a Recipe is.
template <class Recipe>
class Kernel {
  static constexpr RowForm kRowForm = Recipe::kRowForm;
  using Tiling = typename Recipe::Tiling;
  using Loop = Mainloop<Tiling, typename Recipe::Stage, typename Recipe::ScaleSource>;
  using Epilogue =
      std::conditional_t<kRowForm.permuted, TransposingEpilogue<Recipe>, RowEpilogue<Recipe>>;

  static constexpr int kLoaderWarp = Tiling::kMathWarps;
  static constexpr int kAnnouncerWarp = kLoaderWarp + 1;
  static constexpr int kFirstDispatcher = kLoaderWarp + 2, kDispatchers = 2;
  static constexpr int kQueuedTiles = 4;
  // Warpgroups that share a tile reach its epilogue together, and the tensor cores idle. If the
  // second starts a few steps late, each multiplies during part of the other's epilogue.
  static constexpr bool kStaggers = Recipe::kShape.staggers;
  static constexpr int kHeadStartSteps = 2;
  static_assert(!kStaggers || Tiling::kClusterSize == 1, "in a cluster, a block may skip a tile");
  static constexpr int kPrefetchedBytes = 256 << 10;  // For all blocks, most of L2.

 public:
  static constexpr int kThreads = Tiling::kThreads;
  static constexpr int kClusterSize = Tiling::kClusterSize;
  using Params = moe::Params;
  static bool blocks_meet(const Params&) { return true; }

  struct Shared {
    typename Recipe::Stage stages[Tiling::kStages];
    typename Loop::State loop;
    union {
      typename Epilogue::Staging staging;
      typename LowTile<Recipe>::Staging low_staging;
    };
    RoutingTables tables;
    // A tile goes from the loader to the math warps to the announcer, which frees its place.
    hw::InShared<Tile> tiles[kQueuedTiles];
    hw::Barrier tile_posted[kQueuedTiles], tile_stored[kQueuedTiles], tile_announced[kQueuedTiles];
    hw::Barrier head_start_taken[kQueuedTiles];
  };

  static DEVICE void run(const Params& params, Shared& shared) { Kernel(params, shared).run(); }

 private:
  DEVICE Kernel(const Params& params, Shared& shared)
      : params_(params), shared_(shared), warp_(hw::warp_idx()) {}

  DEVICE void run() {
    if (hw::thread_idx() == 0) init_barriers();
    // The vote tells the compiler that no warp diverges on it, so all below has uniform registers.
    const bool opened = hw::all_lanes(prepare());
    if (warp_ < Tiling::kMathWarps) {
      Tiling::become_math_warpgroup();
      if (opened) multiply_tiles();
      const bool succeeded = opened && close();
      begin(kCombine);
      combine<kRowForm.results()>(params_, shared_.tables, Worker::of_threads(Tiling::kMathThreads),
                                  succeeded);
    } else {
      Tiling::become_support_warpgroup();
      if (opened && warp_ == kLoaderWarp) load_tiles();
      if (opened && warp_ == kAnnouncerWarp) announce_tiles();
      if (opened && warp_ >= kFirstDispatcher) dispatch_later_rows();
    }
    begin(kDone);
  }

  DEVICE void init_barriers() {
    shared_.loop.init();
    for (int i = 0; i < kQueuedTiles; ++i) {
      hw::init(shared_.tile_posted[i], 1);
      hw::init(shared_.tile_stored[i], Tiling::kMathWarps);
      hw::init(shared_.tile_announced[i], 1);
      if constexpr (kStaggers) hw::init(shared_.head_start_taken[i], 4);
    }
    hw::fence_barrier_init();
  }

  // Afterwards all tokens and routes are visible, and all barriers ready. False if a rank is
  // missing.
  DEVICE bool prepare() {
    const Team everyone = {0, kThreads};
    Counters* counters = params_.buffers.counters;
    begin(kPublish);
    zero_counters(params_.buffers, Worker::of_threads(kThreads));
    publish_tokens<kRowForm>(params_, Worker::of_threads(kThreads));
    if (params_.has_peers()) publish_ids(params_, Worker::of_threads(kThreads));
    // The grid's own barrier must come before any counter is used. A small call needs no other.
    const bool counts_early = params_.has_peers() || params_.routing == Routing::kSortedTogether;
    if (counts_early) {
      begin(kMeet);
      hw::sync_grid();
    }
    if (params_.has_peers() &&
        !meet_ranks(everyone, params_.peers, kOpening, &counters->meetings[kOpening])) {
      return false;
    }
    begin(kRoute);
    Router<kThreads, Tiling::kClusterRows, kRowForm>(params_, shared_.tables).run();
    if (warp_ == kLoaderWarp) prefetch_first_weights();
    begin(kMeet);
    if (counts_early) {
      meet_blocks(everyone, &counters->blocks_routed);
    } else {
      hw::sync_grid();
    }
    if constexpr (kClusterSize > 1) hw::sync_cluster();
    return true;
  }

  // Afterwards every result for this rank is in place, and no peer will touch its workspace again.
  DEVICE bool close() {
    const Team math = {kMathBarrier, Tiling::kMathThreads};
    Meeting* meeting = &params_.buffers.counters->meetings[kClosing];
    begin(kMeet);
    if (params_.has_peers()) return meet_ranks(math, params_.peers, kClosing, meeting);
    meet_blocks(math, &meeting->blocks_arrived);
    return true;
  }

  // Math warps have nothing to multiply until the first rows are in the pool, so they fetch those.
  DEVICE int num_first_rows() const {
    const int needed = params_.sorts() ? schedule().first_route_of(params_.first_row_tiles) : 0;
    return min(needed, 2 * Tiling::kMathWarps * hw::block_count());
  }

  DEVICE void dispatch_later_rows() {
    begin(kDispatch);
    const int end =
        params_.sorts() ? int(shared_.tables.first_route[params_.num_all_experts()]) : 0;
    const Worker worker = Worker::of_warps(kDispatchers, warp_ - kFirstDispatcher);
    dispatch_rows<kRowForm, Tiling::kClusterRows>(
        params_, num_first_rows(), end, kDispatchBatch, worker,
        [&](int row_tile) { wait_for_gate_up(row_tile); });
#pragma unroll 1
    for (int stack = kShared; stack <= kRouted; ++stack)
      zero_unused_rows(params_.stack(stack), worker);
  }

  DEVICE void multiply_tiles() {
    begin(kDispatch);
    // The pool holds all of the first rows at once, so none waits for a place.
    dispatch_rows<kRowForm, Tiling::kClusterRows>(
        params_, 0, num_first_rows(), 1, Worker::of_warps(Tiling::kMathWarps, warp_), [](int) {});
    Loop loop(shared_.stages, shared_.loop);
    for (Ring<kQueuedTiles> queue;; queue.advance()) {
      begin(kWait);
      hw::wait(shared_.tile_posted[queue.idx], queue.filled());
      const Tile& tile = shared_.tiles[queue.idx];
      const bool last = tile.kind == Tile::kNone;
      if (kStaggers && warp_ >= 4 && !last) {
        hw::wait(shared_.head_start_taken[queue.idx], queue.filled());
      }
      if (tile.is_low) {
        multiply_low_tile(tile, shared_.head_start_taken[queue.idx]);
      } else if (Epilogue::has_work(tile, warp_)) {
        multiply_tile(loop, tile, shared_.head_start_taken[queue.idx]);
      } else {
        loop.skip(tile.num_steps);
      }
      hw::sync_warp();
      if (hw::lane_idx() == 0) hw::arrive(shared_.tile_stored[queue.idx]);
      if (last) return;
    }
  }

  DEVICE void multiply_low_tile(const Tile& tile, hw::Barrier& head_start_taken) {
    if (kStaggers && warp_ < 4 && hw::elect_one()) hw::arrive(head_start_taken);
    wait_for_rows(tile);
    begin(kLow, tile.row_tile);
    LowTile<Recipe>(params_, tile, shared_.low_staging, warp_).multiply();
  }

  DEVICE void multiply_tile(Loop& loop, const Tile& tile, hw::Barrier& head_start_taken) {
    Epilogue epilogue(params_, tile, shared_.staging, warp_);
    begin(tile.kind == Tile::kGateUp ? kGateUp : kDown, tile.row_tile);
    typename Tiling::Totals totals;
    Recipe::with_product(params_, half_of<Recipe>(params_, tile, 0).weights, [&](auto product) {
      int steps_alone = kStaggers && warp_ < 4 ? min(tile.num_steps, kHeadStartSteps) : 0;
      loop.multiply(product, totals, tile.num_steps, warp_, [&] {
        if (kStaggers && --steps_alone == 0 && hw::elect_one()) hw::arrive(head_start_taken);
      });
    });
    begin(kEpilogue, tile.row_tile);
    if (!epilogue.has_rows()) return;
    epilogue.scale_and_bias(totals[0], half_of<Recipe>(params_, tile, 0));
    epilogue.scale_and_bias(totals[1], half_of<Recipe>(params_, tile, 1));
    if (const int lows = schedule().low_tiles(tile.stack, tile.kind)) {
      wait_for_count(lows_ready(params_, tile), lows * kClusterSize);
      add_adapter<Recipe>(totals[0], params_, tile, 0, warp_);
      add_adapter<Recipe>(totals[1], params_, tile, 1, warp_);
    }
    if (tile.kind == Tile::kDown) return epilogue.store_results(totals);
    if (tile.kind != Tile::kGateUp) hw::trap();
    if (params_.problem.keeps()) {
      epilogue.keep(totals[0], half_of<Recipe>(params_, tile, 0));
      epilogue.keep(totals[1], half_of<Recipe>(params_, tile, 1));
    }
    if (params_.problem.activation.is_gated()) {
      activate(totals[0], totals[1], params_.problem.activation);
    } else {
      square_positives(totals[0]), square_positives(totals[1]);
      const TileHalf second = half_of<Recipe>(params_, tile, 1);
      if (second.columns_left() > 0) epilogue.store_intermediates(totals[1], second.first_column);
    }
    epilogue.store_intermediates(totals[0], tile.first_column);
  }

  DEVICE Schedule<Recipe> schedule() const { return {params_, shared_.tables}; }
  DEVICE int layer() const { return hw::load_constant(params_.problem.layer); }
  static DEVICE int first_ticket() { return hw::block_idx() / kClusterSize; }

  // A small batch is bound by reading weights, so that starts while the rows are still on their
  // way.
  DEVICE void prefetch_first_weights() {
    const Tile tile = schedule().tile(first_ticket(), layer());
    if (tile.kind == Tile::kNone) return;
    prefetch_factors<Recipe>(params_, tile);
    if (!hw::elect_one()) return;
    constexpr int kSteps = kPrefetchedBytes / (Tiling::kColumns * Recipe::kWeightBytes);
    const TileOperands<Recipe> operands(params_, tile);
#pragma unroll 1
    for (int step = 0; step < kSteps && step < tile.num_steps; ++step) operands.prefetch(step);
  }

  DEVICE void load_tiles() {
    const int own_layer = layer();
    Loop loop(shared_.stages, shared_.loop);
    Ring<kQueuedTiles> queue;
    for (int ticket = first_ticket();; ticket = next_ticket(ticket)) {
      begin(kWait);
      const Tile tile = schedule().tile(ticket, own_layer);
      if (hw::lane_idx() == 0) {
        hw::wait(shared_.tile_announced[queue.idx], queue.freed());
        shared_.tiles[queue.idx] = tile;
        hw::arrive(shared_.tile_posted[queue.idx]);
      }
      queue.advance();
      if (tile.kind == Tile::kNone) return hw::wait_for_copies();
      prefetch_factors<Recipe>(params_, tile);
      wait_for_rows(tile);
      // Other blocks wrote these rows with ordinary stores, and TMA is about to read them.
      hw::fence_proxy_global();
      begin(tile.kind == Tile::kGateUp ? kGateUp : kDown, tile.row_tile);
      const TileOperands<Recipe> operands(params_, tile);
      loop.load(tile.num_steps, Recipe::scales_of(operands),
                [&](int step, int idx, hw::Barrier& filled) {
                  operands.load(step, shared_.stages[idx], filled);
                });
    }
  }

  // A lone block takes whichever tile is next, which evens out tiles of different cost. The blocks
  // of a cluster must agree, so they take turns with the other clusters.
  DEVICE int next_ticket(int ticket) {
    if constexpr (kClusterSize > 1) return ticket + hw::block_count() / kClusterSize;
    if (hw::lane_idx() == 0) ticket = hw::add_relaxed(&params_.buffers.counters->tickets_taken, 1);
    return hw::block_count() + hw::shuffle(ticket, 0);
  }

  DEVICE void wait_for_rows(const Tile& tile) {
    if (tile.kind == Tile::kDown) {
      wait_for_gate_up(tile.row_tile);
    } else if (params_.sorts()) {
      wait_for_count(params_.buffers.rows_arrived + tile.row_tile, tile.tile_rows);
    }
  }

  DEVICE void wait_for_gate_up(int row_tile) {
    wait_for_count(params_.buffers.columns_ready + row_tile, schedule().gate_up_tiles(row_tile));
  }

  // The math warps' arrivals order their stores before this release, which passes them on.
  DEVICE void announce_tiles() {
    if (hw::lane_idx() != 0) return;
    for (Ring<kQueuedTiles> queue;; queue.advance()) {
      hw::wait(shared_.tile_stored[queue.idx], queue.filled());
      const Tile& tile = shared_.tiles[queue.idx];
      if (tile.kind == Tile::kNone) return;
      if (tile.is_low) {
        hw::add_release<hw::Scope::kGpu>(lows_ready(params_, tile), 1);
      } else if (tile.kind == Tile::kGateUp) {
        hw::add_release<hw::Scope::kGpu>(params_.buffers.columns_ready + tile.row_tile, 1);
      }
      hw::arrive(shared_.tile_announced[queue.idx]);
    }
  }

  // Records in the timeline, if there is one, a phase that lasts until the warp's next. Events
  // beyond the buffer are dropped.
  DEVICE void begin(Phase phase, int detail = 0) {
    if constexpr (Tiling::kRecordsTimeline) {
      const TimelineBuffer& timeline = params_.timeline;
      if (hw::lane_idx() != 0 || num_events_ == timeline.events_per_warp) return;
      const int warp = hw::from_here_on(hw::thread_idx()) / hw::kWarpSize;
      const int track = hw::block_idx() * kTimelineWarps + warp;
      const uint64_t now = hw::now_ns();
      hw::store(timeline.events + int64_t{track} * timeline.events_per_warp + num_events_++,
                hw::Bytes16{uint32_t(phase), uint32_t(detail), uint32_t(now), uint32_t(now >> 32)});
    }
  }

  const Params& params_;
  Shared& shared_;
  int warp_;
  int num_events_ = 0;
};

template <class Recipe>
inline constexpr Variant kVariant = {.tiling = Recipe::kShape,
                                     .row_form = Recipe::kRowForm,
                                     .weight_bytes = Recipe::kWeightBytes,
                                     .splits_blocks = Recipe::kSplitsBlocks,
                                     .takes = Recipe::takes,
                                     .require_scales = Recipe::require_scales,
                                     .resident_blocks = hw::resident_blocks<Kernel<Recipe>>,
                                     .launch = hw::launch<Kernel<Recipe>>,
                                     .preload = hw::preload<Kernel<Recipe>>};

template <class... Recipes>
void add_variants(Variants& variants) {
  variants.insert(variants.end(), {&kVariant<Recipes>...});
}

}  // namespace megamoe::moe
