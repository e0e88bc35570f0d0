// 128 channels of one row, in the registers of four adjacent lanes.
#pragma once

#include "gpu/elements.h"

namespace megamoe {

// Each lane holds 8 neighbours out of every 32 channels.
struct RowBlock {
  static constexpr int kLanes = 4, kRuns = 4, kRun = 8;
  float runs[kRuns][kRun];

  static DEVICE int first_channel(int run) { return 32 * run + kRun * (hw::lane_idx() % kLanes); }

  // The row has `channels` left from `element`. The block has zeros beyond them.
  template <Dtype kType>
  DEVICE void load(const void* rows, int64_t element, int channels) {
    Packed<kType, kRun> packed[kRuns] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (32 * run < channels) packed[run].load(rows, element + first_channel(run));
    }
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i) runs[i / kRun][i % kRun] = packed[i / kRun][i % kRun];
  }

  template <class Function>
  DEVICE void apply(Function function) {
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i) {
      runs[i / kRun][i % kRun] = function(runs[i / kRun][i % kRun]);
    }
  }

  // For the whole warp.
  DEVICE float e4m3_scale() const {
    float amax = 0;
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i)
      amax = hw::max_nan(amax, fabsf(runs[i / kRun][i % kRun]));
    return block_scale<kLanes>(amax);
  }

  // A permuted block is stored whole, and any other only as far as `channels`.
  template <Dtype kType, bool kPermuted = false>
  DEVICE void store(void* block, int channels) const {
    if constexpr (kPermuted) return store_permuted<kType>(block);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (32 * run < channels)
        Packed<kType, kRun>::from(runs[run]).store(block, first_channel(run));
    }
  }

 private:
  // A tensor core takes its operand from four lanes in turn, a word from each. So that a lane can
  // decode 32 neighbouring weights, the channels that they meet are dealt out in the same way.
  // A word pairs 16-bit channels that lie 4 apart, as their 4-bit weights do in a word's halves.
  template <Dtype kType>
  DEVICE void store_permuted(void* block) const {
    constexpr int kInWord = 4 / bytes_of(kType);
    float values[kRuns * kRun];
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i) {
      const int word = i / (kRuns * kInWord), run = i / kInWord % kRuns, in_word = i % kInWord;
      values[i] = runs[run][kInWord == 2 ? word + 4 * in_word : 4 * word + in_word];
    }
    Packed<kType, kRuns * kRun>::from(values).store(block, 32 * (hw::lane_idx() % kLanes));
  }
};

}  // namespace megamoe
