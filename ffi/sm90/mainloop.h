// The main loop of every matrix kernel. One loader warp streams stages into a ring in shared
// memory, and the math warpgroups multiply them. Two types say what the bytes mean.
//
// A ScaleSource is the loader's, and is made for each tile:
//   Staged          a stage's scales
//   fetch(staged)   starts the copy of the next step's, in every lane
// A Product is the math warps', and is made for each tile too:
//   multiply(...)   adds one stage to the totals, and calls release() once it is read
//   kOverlapsSteps  if set, release() says that of the stage before
#pragma once

#include "sm90/stage.h"

namespace megamoe {

// A position in a ring of shared-memory buffers that mbarriers guard.
template <int kSize>
struct Ring {
  int idx = 0;
  uint32_t lap = 0;

  // The parity that completes when this lap's buffer has been filled.
  DEVICE uint32_t filled() const { return lap; }
  // The parity that completes when the last lap's buffer has been freed. On a new barrier, a wait
  // for parity 1 passes at once.
  DEVICE uint32_t freed() const { return lap ^ 1; }

  DEVICE void advance() {
    if (++idx == kSize) idx = 0, lap ^= 1;
  }
};

struct NoScales {
  struct Staged {};
  DEVICE void fetch(Staged&) {}
};

struct DoNothing {
  DEVICE void operator()() const {}
};

template <class Tiling, class Stage, class ScaleSource>
class Mainloop {
 public:
  // Apart from the stages, so that their alignment costs no padding.
  struct State {
    typename ScaleSource::Staged scales[Tiling::kStages];
    hw::Barrier stage_filled[Tiling::kStages];
    hw::Barrier stage_read[Tiling::kStages];

    DEVICE void init() {
      for (int i = 0; i < Tiling::kStages; ++i) {
        // One arrival announces TMA's bytes; each loader lane adds one when its scales have landed.
        hw::init(stage_filled[i], 1 + hw::kWarpSize + Tiling::kDecodingTeamWarps);
        hw::init(stage_read[i], Tiling::kMathWarps * Tiling::kClusterSize);
      }
    }
  };

  DEVICE Mainloop(Stage* stages, State& state) : stages_(stages), state_(state) {}

  // For the whole loader warp. One lane calls start_boxes(step, stage_idx, stage_filled).
  template <class StartBoxes>
  DEVICE void load(int num_steps, ScaleSource scales, StartBoxes&& start_boxes) {
#pragma unroll 1
    for (int step = 0; step < num_steps; ++step, ring_.advance()) {
      hw::Barrier& filled = state_.stage_filled[ring_.idx];
      hw::wait(state_.stage_read[ring_.idx], ring_.freed());
      if (hw::elect_one()) start_boxes(step, ring_.idx, filled);
      scales.fetch(state_.scales[ring_.idx]);
      hw::arrive_after_copies(filled);
    }
  }

  // For a whole warp, in the loader's place: one step with no scales. One lane calls
  // start_boxes(stage_idx, stage_filled), and all call start_copies(stage).
  //
  // The warp has to wait for its copies, since only then can it fence them for wgmma. So several
  // warps take the steps in turn, though no more than there are stages, and pass the others'.
  template <class StartBoxes, class StartCopies>
  DEVICE void load_with_copies(StartBoxes&& start_boxes, StartCopies&& start_copies) {
    hw::Barrier& filled = state_.stage_filled[ring_.idx];
    hw::wait(state_.stage_read[ring_.idx], ring_.freed());
    if (hw::elect_one()) start_boxes(ring_.idx, filled);
    start_copies(stages_[ring_.idx]);
    hw::wait_for_copies();
    hw::fence_proxy_shared();
    hw::arrive(filled);
    ring_.advance();
  }

  DEVICE void pass() { ring_.advance(); }

  // For a whole math warpgroup. Warpgroups never wait for each other, so the tensor cores serve one
  // while the other decodes or scales, and for up to a ring of stages while it stores.
  template <class Product, class Total, class AfterStep = DoNothing>
  DEVICE void multiply(Product product, Total (&totals)[Tiling::kHalves][Tiling::kHalfValues],
                       int num_steps, int math_warp, AfterStep after_step = {}) {
    constexpr int kLastHalf = Tiling::kHalves - 1;
#pragma unroll
    for (int i = 0; i < Tiling::kHalfValues; ++i) totals[0][i] = 0, totals[kLastHalf][i] = 0;
    add(product, totals, num_steps, math_warp, after_step);
  }

  // The same, on top of what the totals hold.
  template <class Product, class Total, class AfterStep = DoNothing>
  DEVICE void add(Product& product, Total (&totals)[Tiling::kHalves][Tiling::kHalfValues],
                  int num_steps, int math_warp, AfterStep after_step = {}) {
    if constexpr (Product::kOverlapsSteps) pin(totals);
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < num_steps; ++step, ring_.advance()) {
      hw::wait(state_.stage_filled[ring_.idx], ring_.filled());
      product.multiply(totals, stages_[ring_.idx], state_.scales[ring_.idx], math_warp, [&] {
        if (!Product::kOverlapsSteps) release(ring_.idx);
        if (Product::kOverlapsSteps && step > 0) release(previous);
      });
      after_step();
      previous = ring_.idx;
    }
    if constexpr (Product::kOverlapsSteps) {
      hw::wgmma_wait<0>();
      pin(totals);
      if (num_steps > 0) release(previous);
    }
  }

  // For a math warpgroup that has no rows in this tile.
  DEVICE void skip(int num_steps) {
#pragma unroll 1
    for (int step = 0; step < num_steps; ++step, ring_.advance()) {
      hw::wait(state_.stage_filled[ring_.idx], ring_.filled());
      release(ring_.idx);
    }
  }

 private:
  template <class Total>
  static DEVICE void pin(Total (&totals)[Tiling::kHalves][Tiling::kHalfValues]) {
#pragma unroll
    for (auto& half : totals) hw::pin(half);
  }

  // A stage is refilled by every loader of the cluster, so each must hear that it has been read.
  DEVICE void release(int stage_idx) {
    hw::sync_warp();
    if (!hw::elect_one()) return;
    if constexpr (Tiling::kClusterSize == 1) {
      hw::arrive(state_.stage_read[stage_idx]);
    } else {
      hw::arrive_in(state_.stage_read[stage_idx], 0);
      hw::arrive_in(state_.stage_read[stage_idx], 1);
    }
  }

  Stage* stages_;
  State& state_;
  Ring<Tiling::kStages> ring_;
};

}  // namespace megamoe
