// Turns quantised weights into the 16-bit type of the rows, between TMA and wgmma.
//
// Each box of codes becomes the box that TMA would have loaded from 16-bit weights. So the same
// code serves a product along either axis of a matrix, though its scales lie along only one.
#pragma once

#include "sm90/products/column_scales.h"
#include "sm90/products/decoders.h"
#include "sm90/ragged/schedule.h"
#include "sm90/widening.h"

namespace megamoe::ragged {

// Where box `idx` of a step lies in its matrix: at a line, and at an element along it.
struct BoxPlace {
  int line, element;

  DEVICE BoxPlace(const Params& params, const Tile& tile, int depth, int idx) {
    const int column = tile.first_column + idx * kBoxSide;
    const bool along_lines = params.kind == Kind::kDotTransposed;
    line = along_lines ? column : depth, element = along_lines ? depth : column;
  }
};

// For the widening warpgroup. Each thread decodes 32 neighbours, which share a scale, in every box.
template <class Config, Dtype kCodes, Dtype kRows>
class TileDecoder {
  static_assert(Config::kWideningTeamWarps == 4, "all warps work on every stage");
  static constexpr int kBoxes = Config::kColumns / kBoxSide, kVectors = bits_of(kCodes) / 4;

 public:
  DEVICE TileDecoder(const Params& params, const Tile& tile)
      : params_(params),
        tile_(tile),
        matrix_(matrix_of(params, tile)),
        thread_(hw::from_here_on(hw::thread_idx()) % unsigned{hw::kWarpgroupSize}) {}

  // The scales are asked for a step ahead, since they come straight from global memory.
  DEVICE void run(NarrowWeights<Config>& narrow, Stage<Config>* stages, hw::Barrier* stage_filled,
                  Ring<Config::kStages>& ring) const {
    uint32_t scales[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) scales[box] = scale_bits(0, box);
#pragma unroll 1
    for (int step = 0; step < tile_.num_steps; ++step, ring.advance()) {
      hw::wait(narrow.landed[ring.idx], ring.filled());
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const Decoder<kCodes, kRows> decoder(scale_value(scales[box], params_.weights.scale_dtype));
        scales[box] = scale_bits(step + 1, box);
        const int own = box * hw::kWarpgroupSize + thread_;
        decode(decoder, narrow.bytes[ring.idx] + own * kVectors,
               reinterpret_cast<hw::Bytes16*>(stages[ring.idx].weights) + own / 2 * 8);
      }
      // wgmma is to read what we wrote, and TMA to overwrite what we read.
      hw::fence_proxy_shared();
      hw::sync_warp();
      if (hw::elect_one()) hw::arrive(stage_filled[ring.idx]);
    }
  }

 private:
  // Codes past an edge are zero, and must meet a finite scale.
  DEVICE uint32_t scale_bits(int step, int box) const {
    const Weights& weights = params_.weights;
    const BoxPlace place(params_, tile_, step * kBoxSide, box);
    const int line = place.line + thread_ / 2, element = place.element + thread_ % 2 * kMinGroup;
    if (line >= weights.columns || element >= weights.depth) return 0;
    const int line_shift = hw::log2(weights.block_columns), group_shift = hw::log2(weights.group);
    const int64_t block =
        int64_t{matrix_} * (((weights.columns - 1) >> line_shift) + 1) + (line >> line_shift);
    const int64_t idx =
        block * (((weights.depth - 1) >> group_shift) + 1) + (element >> group_shift);
    if (weights.scale_dtype == Dtype::kF32) return load<uint32_t>(idx);
    return weights.scale_dtype == Dtype::kE8m0 ? load<uint8_t>(idx) : load<uint16_t>(idx);
  }

  template <class T>
  DEVICE uint32_t load(int64_t idx) const {
    return hw::load_constant(static_cast<const T*>(params_.weights.scales) + idx);
  }

  // Writes this thread's half of a line, with the 128-byte swizzle.
  DEVICE void decode(const Decoder<kCodes, kRows>& decoder, const hw::Bytes16* codes,
                     hw::Bytes16* line) const {
    hw::Bytes16 vectors[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) vectors[i] = hw::load_staged(codes + i);
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      uint32_t pairs[4];
      decoder.decode(&vectors[run * kVectors / 4].at[run * kVectors % 4], pairs);
      const hw::Bytes16 in_order = {
          hw::pick_bytes(pairs[0], pairs[1], 0x5410), hw::pick_bytes(pairs[2], pairs[3], 0x5410),
          hw::pick_bytes(pairs[0], pairs[1], 0x7632), hw::pick_bytes(pairs[2], pairs[3], 0x7632)};
      hw::store_staged(line + ((thread_ % 2 * 4 + run) ^ (thread_ / 2 % 8)), in_order);
    }
  }

  const Params& params_;
  const Tile& tile_;
  int matrix_, thread_;
};

}  // namespace megamoe::ragged
