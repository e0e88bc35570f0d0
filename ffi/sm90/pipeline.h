// What the matmul and the grouped kernel have in common: a block's roles, and a tile's way from
// the operands through shared memory to the result. A Kernel says what each role does:
//
//   init_barriers()       in one thread, for the kernel's own
//   prepare()             in every thread, ahead of the block's first sync
//   for_each_tile(body)   every role finds the block's tiles for itself
//   multiply_tiles()      in the math warpgroups
//   load(tile)            in the loader warp
//   assist(idx)           in the three warps beside the loader
//   decode(tile)          in one more warpgroup, if the weights arrive as codes
#pragma once

#include <array>

#include "sm90/decoding.h"
#include "sm90/mainloop.h"
#include "sm90/row_store.h"

namespace megamoe {

// Beside the decoders, a thread starts with too few registers for a wgmma that spans both halves.
template <class Tiling>
inline constexpr int kWgmmaParts = Tiling::kDecodes ? Tiling::kHalves : 1;

// How a tile's operands reach their stage, where that is not the kernel's usual way.
struct Route {
  bool loads_rows = true;       // With TMA. Otherwise the caller copies them.
  bool decodes_weights = true;  // If the kernel has decoders
};

// `Own` is what else the kernel keeps in shared memory.
template <class Tiling, class ScaleSource, class Own>
class Pipeline {
 public:
  using Loop = Mainloop<Tiling, Stage<Tiling>, ScaleSource>;
  static constexpr int kLoaderWarp = Tiling::kMathWarps, kFirstDecoder = kLoaderWarp + 4;

  struct Shared {
    Stage<Tiling> stages[Tiling::kStages];
    RowStore::Staging staging[Tiling::kMathWarps];
    std::array<StagedCodes<Tiling>, Tiling::kDecodes ? Tiling::kStages : 0> codes;
    std::array<hw::Barrier, Tiling::kDecodes ? Tiling::kStages : 0> codes_landed;
    typename Loop::State loop;
    Own own;
  };

  DEVICE explicit Pipeline(Shared& shared)
      : warp(hw::warp_idx()), loop(shared.stages, shared.loop), shared_(shared) {}

  template <class Kernel>
  DEVICE void run(Kernel& kernel) {
    if (hw::thread_idx() == 0) {
      shared_.loop.init();
      for (hw::Barrier& landed : shared_.codes_landed) hw::init(landed, 1);
      kernel.init_barriers();
      hw::fence_barrier_init();
    }
    kernel.prepare();
    Tiling::kClusterSize > 1 ? hw::sync_cluster() : hw::sync_block();
    if (warp < Tiling::kMathWarps) {
      Tiling::become_math_warpgroup();
      kernel.multiply_tiles();
      leave_together();
    } else {
      Tiling::become_support_warpgroup();
      support(kernel);
      leave_together();
    }
  }

  // For the loader.
  DEVICE void load(const Feed& feed, const Tile& tile, ScaleSource scales, Route route = {}) {
    loop.load(tile.num_steps, scales, [&](int step, int idx, hw::Barrier& filled) {
      start_step(feed, tile, route, step, idx, filled);
    });
  }

  // For one lane of a loader, once stage `idx` is free.
  DEVICE void start_step(const Feed& feed, const Tile& tile, Route route, int step, int idx,
                         hw::Barrier& filled) {
    Stage<Tiling>& stage = shared_.stages[idx];
    const bool as_codes = Tiling::kDecodes && route.decodes_weights;
    const int row_bytes = route.loads_rows ? sizeof(stage.rows) : 0;
    hw::arrive_expecting(filled, row_bytes + (as_codes ? 0 : sizeof(stage.weights)));
    if (route.loads_rows) {
      hw::tma_load(stage.rows, feed.rows_map, {step * hw::kBoxBytes, tile.first_row, 0}, filled);
    }
    if constexpr (Tiling::kDecodes) {
      // The decoders take part in every step, if only to say that they have nothing to do.
      hw::Barrier& landed = shared_.codes_landed[idx];
      hw::arrive_expecting(landed, as_codes ? Tiling::kColumns * feed.line_bytes : 0);
      void* boxes = as_codes ? static_cast<void*>(&shared_.codes[idx]) : stage.weights;
      start_weights(feed, boxes, tile, step * kBoxSide, as_codes ? landed : filled);
    } else {
      start_weights(feed, stage.weights, tile, step * kBoxSide, filled);
    }
  }

  // For one lane of a loader. The blocks of a cluster each load their share for all.
  static DEVICE void start_weights(const Feed& feed, void* boxes, const Tile& tile, int depth,
                                   hw::Barrier& landed) {
    const int line_bytes = Tiling::kDecodes ? feed.line_bytes : hw::kBoxBytes;
    constexpr int kBoxes = Tiling::kColumns / kBoxSide / Tiling::kClusterSize;
#pragma unroll
    for (int i = 0; i < kBoxes; ++i) {
      const int box = Tiling::cluster_rank() * kBoxes + i;
      const BoxPlace place(feed.major, tile.first_column + box * kBoxSide, depth);
      const hw::BoxOrigin origin = {place.element / kBoxSide * line_bytes, place.line, tile.matrix};
      uint8_t* staged = static_cast<uint8_t*>(boxes) + box * kBoxSide * line_bytes;
      if constexpr (Tiling::kClusterSize > 1) {
        hw::tma_multicast(staged, feed.weights_map, origin, landed, Tiling::kWholeCluster);
      } else {
        hw::tma_load(staged, feed.weights_map, origin, landed);
      }
    }
  }

  // For the decoders. `weights` have the feed's format, and need not be the feed's own.
  template <Grain... kGrains>
  DEVICE void decode(const Feed& feed, const Weights& weights, const Tile& tile) {
    TileDecoder<Tiling, kGrains...> decoder(feed, weights, tile, (team() - decoded_.idx) % kTeams);
    for_own_stages(tile.num_steps, [&](int step, int idx) {
      decoder.decode(shared_.codes[idx], shared_.stages[idx].weights, step + kTeams);
      // wgmma is to read what we wrote, and TMA to overwrite what we read.
      hw::fence_proxy_shared();
    });
  }

  // For the decoders, in steps whose weights arrive as floats.
  DEVICE void decode_nothing(int num_steps) {
    for_own_stages(num_steps, [](int, int) {});
  }

  // For a math warp: whether the tile has rows for its warpgroup, and for itself.
  DEVICE bool warpgroup_has_rows(const Tile& tile) const {
    return warp / 4 * kWarpgroupRows < tile.rows;
  }
  DEVICE bool warp_has_rows(const Tile& tile) const { return warp * kWarpRows < tile.rows; }

  // For a math warp. The result is a matrix of `width` columns.
  DEVICE void store(const Tile& tile, const typename Tiling::Totals& totals, void* result,
                    Dtype dtype, int width) {
    const int row = warp * kWarpRows + hw::from_here_on(hw::lane_idx()) % unsigned{kWarpRows};
    const int64_t element = int64_t{tile.first_row + row} * width + tile.first_column;
    uint8_t* start = static_cast<uint8_t*>(result) + element * bytes_of(dtype);
    RowStore rows(shared_.staging[warp], row < tile.rows ? start : nullptr);
    with_wide_float(dtype, [&](auto type) {
#pragma unroll
      for (int half = 0; half < Tiling::kHalves; ++half) {
        const int column = half * Tiling::kHalfColumns;
        rows.store<decltype(type)::value>(totals[half], column, width - tile.first_column - column);
      }
    });
  }

  const int warp;
  Loop loop;

 private:
  static constexpr unsigned kTeams = Tiling::kDecodes ? 4 / Tiling::kDecodingTeamWarps : 1;

  DEVICE unsigned team() const {
    return unsigned(warp - kFirstDecoder) / Tiling::kDecodingTeamWarps;
  }

  // Teams of decoders take the stages in turn, which hides each one's latency.
  template <class Body>
  DEVICE void for_own_stages(int num_steps, Body&& body) {
#pragma unroll 1
    for (int step = 0; step < num_steps; ++step, decoded_.advance()) {
      const int idx = decoded_.idx;
      if ((team() - idx) % kTeams != 0) continue;
      hw::wait(shared_.codes_landed[idx], decoded_.filled());
      body(step, idx);
      hw::sync_warp();
      if (hw::elect_one()) hw::arrive(shared_.loop.stage_filled[idx]);
    }
  }

  template <class Kernel>
  DEVICE void support(Kernel& kernel) {
    if (warp == kLoaderWarp) {
      kernel.for_each_tile([&](const auto& tile) { kernel.load(tile); });
      hw::wait_for_copies();
    } else if (warp < kFirstDecoder) {
      kernel.assist(warp - kLoaderWarp - 1);
    } else if constexpr (Tiling::kDecodes) {
      kernel.for_each_tile([&](const auto& tile) { kernel.decode(tile); });
    }
  }

  // A block's barriers must outlast the other block's arrivals on them.
  static DEVICE void leave_together() {
    if constexpr (Tiling::kClusterSize > 1) hw::sync_cluster();
  }

  Shared& shared_;
  Ring<Tiling::kStages> decoded_;
};

// A kernel's variants, one for each shape.
template <class Variant, template <class> class Kernel, const TileShape&... kShapes>
std::vector<const Variant*> compiled_variants() {
  static const Variant kVariants[] = {{kShapes, hw::resident_blocks<Kernel<TilingOf<kShapes>>>,
                                       hw::launch<Kernel<TilingOf<kShapes>>>,
                                       hw::preload<Kernel<TilingOf<kShapes>>>}...};
  std::vector<const Variant*> variants;
  for (const Variant& variant : kVariants) variants.push_back(&variant);
  return variants;
}

}  // namespace megamoe
