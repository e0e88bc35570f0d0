// Turns quantised weights into the type of the rows, between TMA and wgmma.
//
// Each box of codes becomes the box that TMA would have loaded from weights of that type. So the
// same code serves a product along either axis of a matrix, and the math warps know nothing of it.
#pragma once

#include <tuple>

#include "sm90/pipeline_plan.h"
#include "sm90/products/decoders.h"

namespace megamoe {

// Beside each stage. It is free when that is: the math warps read a stage only once it is decoded.
template <class Tiling>
struct alignas(128) StagedCodes {
  hw::Bytes16 vectors[Tiling::kColumns * kBoxSide / 16];
};

// Where a box lies in its matrix: at a line, and at an element along it. Beside 8-bit rows, an
// element is a pair of weights.
struct BoxPlace {
  int line, element;

  DEVICE BoxPlace(hw::Major major, int column, int depth) {
    const bool along_lines = major == hw::Major::kDepth;
    line = along_lines ? column : depth, element = along_lines ? depth : column;
  }
};

// For one thread of a team. It has a few parts of a step, each of 32 neighbours in a line.
template <class Tiling, Grain... kGrains>
class TileDecoder {
  static constexpr int kThreads = Tiling::kDecodingTeamWarps * hw::kWarpSize;
  static constexpr int kParts = 2 * Tiling::kColumns / kThreads;

 public:
  // Scales are asked for a turn ahead, since they come straight from global memory.
  DEVICE TileDecoder(const Feed& feed, const Weights& weights, const Tile& tile, int first_step)
      : feed_(feed), weights_(weights), tile_(tile) {
    fetch(first_step);
  }

  DEVICE void decode(const StagedCodes<Tiling>& staged, void* boxes, int next_step) {
    GroupBits groups[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const Fetched& now = fetched_[part];
      groups[part] = {now.scales, now.zero_points >> now.shift, feed_.weights.scale_dtype};
    }
    fetch(next_step);
    with_either<kGrains...>(feed_.grain, [&](auto grain) {
      constexpr Grain kGrain = decltype(grain)::value;
      if constexpr (kGrain == Grain::kNone) {
        if (feed_.row_dtype == Dtype::kS8) {
          return decode<Dtype::kS4, Dtype::kS8, kGrain>(groups, staged, boxes);
        }
      }
      Decodable::with(feed_.weights.dtype, [&](auto codes) {
        with_16_bit(feed_.row_dtype, [&](auto rows) {
          decode<decltype(codes)::value, decltype(rows)::value, kGrain>(groups, staged, boxes);
        });
      });
    });
  }

 private:
  // As it was loaded: any use would wait for it.
  struct Fetched {
    uint32_t scales, zero_points, shift;
  };

  // Each use works out its addresses anew: there are too few registers to keep them.
  static DEVICE unsigned thread() {
    return hw::from_here_on(hw::thread_idx()) % unsigned{kThreads};
  }

  // A tile with no steps has no matrix.
  DEVICE void fetch(int step) {
    if (feed_.grain == Grain::kNone || step >= tile_.num_steps) return;
    const int own = thread(), matrix = hw::from_here_on(tile_.matrix);
    const int first_column = hw::from_here_on(tile_.first_column);
    // Across lines, a warp's 16 lines have the same 64 scales, of which each lane fetches two.
    const int element = feed_.grain == Grain::kAcrossLines ? own % 32 * 2 : own % 2 * kMinGroup;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int line = part * kThreads / 2;
      const BoxPlace box(feed_.major, first_column + line / kBoxSide * kBoxSide, step * kBoxSide);
      fetched_[part] = fetch(matrix, box.line + line % kBoxSide + own / 2, box.element + element);
    }
  }

  // Codes past an edge are zero, and must meet a finite scale.
  DEVICE Fetched fetch(int64_t matrix, int line, int element) const {
    const Axis &lines = feed_.lines, &elements = feed_.elements;
    if (line >= lines.length || element >= elements.length) return {};
    const int64_t block = matrix * lines.entries + (line >> lines.shift);
    const int64_t idx = block * elements.entries + (element >> elements.shift);
    Fetched fetched = {};
    with_either<4, 2, 1>(feed_.entry_bytes, [&](auto bytes) {
      using Entry =
          std::tuple_element_t<decltype(bytes)::value / 2, std::tuple<uint8_t, uint16_t, uint32_t>>;
      fetched.scales = hw::load_constant(static_cast<const Entry*>(weights_.scales) + idx);
    });
    if (!feed_.weights.zero_points) return fetched;
    const int64_t bit = idx * bits_of(feed_.weights.dtype);
    const auto* byte = static_cast<const uint8_t*>(weights_.zero_points) + (bit >> 3);
    return {fetched.scales, hw::load_constant(byte), uint32_t(bit) % 8};
  }

  // Unrolled for every type of codes, the parts would take more registers than there are.
  template <Dtype kCodes, Dtype kRows, Grain kGrain>
  static DEVICE void decode(GroupBits (&groups)[kParts], const StagedCodes<Tiling>& staged,
                            void* boxes) {
    const unsigned first = thread();
#pragma unroll 1
    for (int part = 0; part < kParts; ++part) {
      decode_part<kCodes, kRows, kGrain>(groups[0], staged, boxes, part * kThreads + first);
#pragma unroll
      for (int i = 1; i < kParts; ++i) groups[i - 1] = groups[i];
    }
  }

  // Writes half `idx` of the boxes' lines, with the 128-byte swizzle.
  template <Dtype kCodes, Dtype kRows, Grain kGrain>
  static DEVICE void decode_part(GroupBits group, const StagedCodes<Tiling>& staged, void* boxes,
                                 unsigned idx) {
    constexpr int kVectors = box_bytes(kCodes, kRows) / 32;
    constexpr GroupBits kUnit = {.scale = 127, .zero_point = 0, .scale_dtype = Dtype::kE8m0};
    const GroupBits shared = kGrain == Grain::kAlongLines ? group : kUnit;
    const Decoder<kCodes, kRows> decoders[2] = {{shared, 0}, {shared, 1}};
    [[maybe_unused]] uint32_t lane_scales = 0;
    if constexpr (kGrain == Grain::kAcrossLines) lane_scales = two_scales<kRows>(group);
    hw::Bytes16 vectors[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      vectors[i] = hw::load_staged(staged.vectors + idx * kVectors + i);
    hw::Bytes16* line = static_cast<hw::Bytes16*>(boxes) + idx / 2 * 8;
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const uint32_t* codes = &vectors[run * kVectors / 4].at[run * kVectors % 4];
      const int place = idx % 2 * 4 + run;
      uint32_t pairs[4];
      decoders[run / 2].decode(codes, pairs);
      hw::Bytes16 in_order;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t& pair = in_order.at[i];
        if constexpr (kCodes == Dtype::kS8 && kGrain != Grain::kAlongLines) {
          pair = unscaled_int8_pair<kRows>(codes[i / 2], i % 2);
        } else {
          pair = hw::pick_bytes(pairs[i % 2 * 2], pairs[i % 2 * 2 + 1], i < 2 ? 0x5410 : 0x7632);
        }
        if constexpr (kGrain == Grain::kAcrossLines) {
          pair = hw::multiply_pairs<kRows>(pair, hw::shuffle(lane_scales, 4 * place + i));
        }
      }
      hw::store_staged(line + (place ^ (idx / 2 % 8)), in_order);
    }
  }

  const Feed& feed_;
  const Weights& weights_;  // For their addresses alone
  const Tile& tile_;
  Fetched fetched_[kParts] = {};
};

}  // namespace megamoe
