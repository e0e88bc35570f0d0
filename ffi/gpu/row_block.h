// 128 channels of one row, in the registers of four adjacent lanes.
#pragma once

#include "gpu/elements.h"

namespace megamoe {

// Each lane holds a run of 8 neighbours out of every 32 channels.
struct RowBlock {
  static constexpr int kLanes = 4, kRuns = 4, kRun = 8, kValues = kRuns * kRun;
  float values[kValues];

  // Worked out anew at each use, so that no register is spent to keep an address.
  static DEVICE int lane() { return hw::from_here_on(hw::thread_idx()) % unsigned{kLanes}; }
  static DEVICE int first_channel(int run) { return 32 * run + kRun * lane(); }

  // The row has `channels` left from `element`. The block has zeros beyond them.
  template <Dtype kType>
  static DEVICE Packed<kType, kValues> load_codes(const void* rows, int64_t element, int channels) {
    Packed<kType, kRun> packed[kRuns] = {};
    element += first_channel(0);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (32 * run < channels) packed[run].load(rows, element + 32 * run);
    }
    return hw::bit_cast<Packed<kType, kValues>>(packed);
  }

  template <Dtype kType>
  DEVICE void load(const void* rows, int64_t element, int channels) {
    const auto codes = load_codes<kType>(rows, element, channels);
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = codes[i];
  }

  // For the whole warp.
  DEVICE float e4m3_scale() const {
    float amax = 0;
#pragma unroll
    for (float value : values) amax = hw::max_nan(amax, fabsf(value));
    return block_scale<kLanes>(amax);
  }

  // Only as far as `channels`.
  template <Dtype kType>
  DEVICE void store(void* block, int channels) const {
    const int first = first_channel(0);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (32 * run >= channels) continue;
      Packed<kType, kRun>::from(values + run * kRun).store(block, first + 32 * run);
    }
  }

  // A tensor core takes its operand from four lanes in turn, a word from each. So that a lane can
  // decode 32 neighbouring weights, the channels that they meet are dealt out in the same way.
  // A word pairs 16-bit channels that lie 4 apart, as their 4-bit weights do in a word's halves.
  template <Dtype kType>
  DEVICE RowBlock permuted() const {
    constexpr int kInWord = 4 / bytes_of(kType);
    RowBlock dealt;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int word = i / (kRuns * kInWord), run = i / kInWord % kRuns, in_word = i % kInWord;
      dealt.values[i] =
          values[run * kRun + (kInWord == 2 ? word + 4 * in_word : 4 * word + in_word)];
    }
    return dealt;
  }

  static DEVICE int first_permuted() { return kValues * lane(); }

  template <Dtype kType>
  DEVICE void store_permuted(void* block) const {
    Packed<kType, kValues>::from(permuted<kType>().values).store(block, first_permuted());
  }
};

}  // namespace megamoe
