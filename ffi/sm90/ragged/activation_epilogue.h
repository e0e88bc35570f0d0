// Takes a math warp's totals back through the activation, as ActivationGradient describes.
//
// The totals pass through shared memory, so that each lane gets 8 neighbours and all of global
// memory is touched in whole lines. That also lets one short loop serve every register.
#pragma once

#include "sm90/ragged/launch.h"
#include "sm90/ragged/slopes.h"
#include "sm90/row_store.h"

namespace megamoe::ragged {

// Each half of a tile must be one block of columns, which shares a scale and a part of dweights.
constexpr bool has_activations(int tile_columns) { return tile_columns == 2 * kScaleBlock; }

template <class Tiling>
DEVICE bool ends_in_activation(const Params& params) {
  return has_activations(Tiling::kColumns) && params.through.up;
}

// For one lane: asks for gate and up while the tile is still being multiplied.
template <class Tiling>
DEVICE void prefetch_activation_inputs(const Params& params, const Tile& tile) {
#pragma unroll 1
  for (int column = 0; column < Tiling::kColumns; column += kBoxSide) {
    const hw::BoxOrigin origin = {2 * (tile.first_column + column), tile.first_row, 0};
    if (params.through.gate) hw::tma_prefetch(params.gate_map, origin);
    hw::tma_prefetch(params.up_map, origin);
  }
}

// In a turn, the warp takes one half of two rows.
template <class Tiling, Dtype kType>
class ActivationEpilogue {
 public:
  DEVICE ActivationEpilogue(const Params& params, const Tile& tile, int warp,
                            RowStore::Staging& staging)
      : params_(params), through_(params.through), tile_(tile), staging_(staging), warp_(warp) {}

  DEVICE void run(const typename Tiling::Totals& totals) {
    const bool has_two_halves = tile_.first_column + kScaleBlock < params_.width;
    const int turns = (1 + has_two_halves) * kTurnsInHalf;
    // Were the first fetch ahead of the loop, ptxas would have each turn wait for the next one's.
    Inputs next = Tiling::kDecodes ? fetch(0) : Inputs{};
#pragma unroll 1
    for (int turn = Tiling::kDecodes ? 0 : hw::from_here_on(-1); turn < turns; ++turn) {
      const Inputs inputs = next;
      const auto fetch_next = [&] { next = turn + 1 < turns ? fetch(turn + 1) : Inputs{}; };
      // Beside the decoders there are too few registers for two turns' inputs.
      if constexpr (!Tiling::kDecodes) fetch_next();
      if (turn < 0) continue;
      if (turn % 2 == 0) stage(totals, turn / 2);
      float intermediate[kRun];
      const Gradients gradients = gradients_of(inputs, unweighted(turn), intermediate);
      const Place place = place_in(turn);
      store(gradients.gate, through_.dgate, place);
      store(gradients.up, params_.out, place);
      if constexpr (Tiling::kDecodes) fetch_next();
      round_as_rows(intermediate);
      store_weight_gradient(unweighted(turn), intermediate, place);
#pragma unroll
      for (float& value : intermediate) value *= inputs.weight;
      store(Run::from(intermediate), through_.intermediate, place);
    }
  }

 private:
  static constexpr int kRun = 8, kLanesInRow = kScaleBlock / kRun;
  static constexpr int kTurnsInHalf = kWarpRows / 2, kStagedRows = 4;
  static_assert(kStagedRows * kScaleBlock * sizeof(float) == sizeof(RowStore::Staging));
  using Run = Packed<kType, kRun>;
  using Floats = Packed<Dtype::kF32, kRun>;

  struct Inputs {
    Run gate, up;
    float weight;
  };

  struct Gradients {
    Run gate, up;
  };

  struct Place {
    int row, column;
    bool is_inside;
  };

  DEVICE Place place_in(unsigned turn) const {
    const unsigned lane = own_lane();
    const int row = warp_ * kWarpRows + turn % kTurnsInHalf * 2 + lane / kLanesInRow;
    const int column =
        tile_.first_column + turn / kTurnsInHalf * kScaleBlock + lane % kLanesInRow * kRun;
    return {tile_.first_row + row, column, row < tile_.rows && column < params_.width};
  }

  DEVICE int64_t element_at(Place place) const {
    return int64_t{place.row} * params_.width + place.column;
  }

  // Zeros give zeros in every result. They stand in past the edges, and past the last group.
  DEVICE Inputs fetch(int turn) const {
    const Place place = place_in(turn);
    Inputs inputs = {};
    if (!place.is_inside || tile_.num_steps == 0) return inputs;
    if (through_.gate) inputs.gate.load(through_.gate, element_at(place));
    inputs.up.load(through_.up, element_at(place));
    inputs.weight = hw::load_constant(through_.weights + place.row);
    return inputs;
  }

  // Each row permutes its runs, so that the four rows of one store fall in distinct banks.
  template <int kCount>
  DEVICE auto& staged(unsigned row, unsigned run, unsigned in_run) const {
    const unsigned place = run / kStagedRows * kStagedRows + (run % kStagedRows ^ row);
    float* start = reinterpret_cast<float*>(&staging_) + row * kScaleBlock + place * kRun + in_run;
    return *reinterpret_cast<hw::InShared<hw::Vector<uint32_t, kCount>>*>(start);
  }

  // The rows of two turns, which half of the lanes hold.
  DEVICE void stage(const typename Tiling::Totals& totals, unsigned idx) {
    const unsigned lane = own_lane(), row = fragment_row(0, lane);
    hw::sync_warp();
    with_either<0u, 1u, 2u, 3u>(idx / 2, [&](auto part) {
      constexpr int kHalf = decltype(part)::value / 2, kRow = decltype(part)::value % 2;
      if (row / kStagedRows != idx % 2) return;
#pragma unroll
      for (int pair = 0; pair < kScaleBlock / 8; ++pair) {
        const float* values = totals[kHalf] + value_idx(pair, kRow);
        staged<2>(row % kStagedRows, pair, fragment_column(0, lane)) =
            Packed<Dtype::kF32, 2>::from(values).vectors[0];
      }
    });
    hw::sync_warp();
  }

  // The lane's totals: the intermediate's gradient, before its routing weight.
  DEVICE Floats unweighted(unsigned turn) const {
    const unsigned lane = own_lane();
    const unsigned row = turn % 2 * 2 + lane / kLanesInRow, run = lane % kLanesInRow;
    return {{staged<4>(row, run, 0), staged<4>(row, run, 4)}};
  }

  DEVICE Gradients gradients_of(const Inputs& inputs, const Floats& unweighted,
                                float (&intermediate)[kRun]) const {
    Gradients gradients;
    with_slopes(through_.activation, [&](auto slopes_at) {
      float along_gate[kRun], along_up[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const Slopes slopes = slopes_at(inputs.gate[i], inputs.up[i]);
        const float weighted = inputs.weight * unweighted[i];
        intermediate[i] = slopes.value;
        along_gate[i] = weighted * slopes.along_gate, along_up[i] = weighted * slopes.along_up;
      }
      gradients = {Run::from(along_gate), Run::from(along_up)};
    });
    return gradients;
  }

  DEVICE void store(const Run& run, void* result, Place place) const {
    if (result && place.is_inside) run.store(result, element_at(place));
  }

  DEVICE void store_weight_gradient(const Floats& unweighted, const float (&intermediate)[kRun],
                                    Place place) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) sum = fmaf(unweighted[i], intermediate[i], sum);
#pragma unroll
    for (int distance = 1; distance < kLanesInRow; distance *= 2) {
      sum += hw::shuffle(sum, hw::lane_idx() ^ distance);
    }
    if (!place.is_inside || place.column % kScaleBlock != 0) return;
    const int64_t part = place.column / kScaleBlock;
    hw::store(through_.dweights + part * params_.groups.num_rows + place.row, sum);
  }

  DEVICE void round_as_rows(float (&values)[kRun]) const {
    if (through_.rows == Dtype::kE4m3) {
      float amax = 0;
#pragma unroll
      for (float value : values) amax = hw::max_nan(amax, fabsf(value));
      const float scale = block_scale<kLanesInRow>(amax), inverse = hw::fast_reciprocal(scale);
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
        const auto codes =
            hw::unpack_e4m3(hw::pack_e4m3(values[i] * inverse, values[i + 1] * inverse));
        values[i] = codes.at[0] * scale, values[i + 1] = codes.at[1] * scale;
      }
      // Until it has its routing weight, a scaled row may be beyond float16's range.
      if (kType == Dtype::kF16) return;
    }
    const Run rounded = Run::from(values);
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = rounded[i];
  }

  const Params& params_;
  const ActivationGradient& through_;
  const Tile& tile_;
  RowStore::Staging& staging_;
  const int warp_;
};

}  // namespace megamoe::ragged
