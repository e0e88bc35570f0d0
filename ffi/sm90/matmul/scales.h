// The loader's half of the main loop's Format: the scales that change along k, for any operands.
#pragma once

#include "sm90/fragment.h"
#include "sm90/matmul/schedule.h"

namespace megamoe::matmul {

template <class Config>
struct StageScales {
  // The first index is the half step. What a call does not have is never fetched, and stays 1.
  template <int kRows>
  struct alignas(16) Scales {
    hw::InShared<float> rows[2 * kRows];
    hw::InShared<float> columns[2 * Config::kColumns];
    hw::InShared<float> halves[2];
  };

  // What one loader lane copies for a tile. Null where that would lie past an edge.
  struct ScaleSource {
    const Params& params;
    const float *rows = nullptr, *columns = nullptr, *half = nullptr;
    int rescalings = 0;

    DEVICE ScaleSource(const Params& params, Tile tile) : params(params) {
      const Problem& problem = params.problem;
      const int lane = hw::lane_idx();
      const int row = tile.first_row + 4 * lane, column = tile.first_column + 4 * lane;
      const int block = tile.first_column / kScaleBlock + lane;
      if (problem.x.group_scales && 4 * lane < Config::kRows && row < problem.m) {
        rows = problem.x.group_scales + row;
      }
      if (problem.w.group_scales && 4 * lane < Config::kColumns && column < problem.n) {
        columns = problem.w.group_scales + column;
      }
      if (problem.w.block_scales && lane < Config::kHalves && block * kScaleBlock < problem.n) {
        half = problem.w.block_scales + int64_t{block} * params.w_steps.groups;
      }
    }
  };

  static DEVICE void fetch_scales(Scales<Config::kRows>& scales, ScaleSource& source) {
    if (source.params.scaling == Scaling::kNever) return;
    fetch(scales, source, 0);
    if (source.params.scaling == Scaling::kByHalfStep) fetch(scales, source, 1);
  }

  // For all threads of the block, ahead of a sync.
  static DEVICE void set_to_one(Scales<Config::kRows> (&stages)[Config::kStages]) {
    constexpr int kCount = Config::kStages * sizeof(Scales<Config::kRows>) / sizeof(float);
    auto* values = reinterpret_cast<hw::InShared<float>*>(stages);
#pragma unroll 1
    for (int i = hw::thread_idx(); i < kCount; i += Config::kThreads) values[i] = 1;
  }

 private:
  // The last half step may lie past the end of k, where the operands are zero.
  static DEVICE int64_t group_at(int rescaling, ScaleSteps steps) {
    const int group = rescaling >> steps.shift;
    return group < steps.groups ? group : steps.groups - 1;
  }

  static DEVICE void fetch(Scales<Config::kRows>& scales, ScaleSource& source, int half_step) {
    const Params& params = source.params;
    const int lane = hw::lane_idx(), padded_rows = round_up(params.problem.m, 4);
    const int64_t x_group = group_at(source.rescalings, params.x_steps);
    const int64_t w_group = group_at(source.rescalings++, params.w_steps);
    auto* rows = scales.rows + half_step * Config::kRows + 4 * lane;
    auto* columns = scales.columns + half_step * Config::kColumns + 4 * lane;
    if (source.rows) hw::copy_async<16>(rows, source.rows + x_group * padded_rows);
    if (source.columns) hw::copy_async<16>(columns, source.columns + w_group * params.problem.n);
    if (source.half) hw::copy_async<4>(scales.halves + lane, source.half + w_group);
  }
};

}  // namespace megamoe::matmul
