// Rearranges codes, of either layout, into a panel's packs. Only their width matters here.
#pragma once

#include "cpu/vector/conversions.h"
#include "cpu/vector/prefetcher.h"

namespace megamoe::cpu {
namespace {

constexpr int kPanelColumns = kPanelVectors * kLanes;
static_assert(kWidestPanel % kPanelColumns == 0);

// One pack of each column of a panel.
using Packs = Bytes[kPanelVectors];

// Packing four vectors requests half as many bytes. The product requests the rest.
constexpr int kPrefetchedPerFour = 2 * kVectorBytes;

// Splits packs: each piece gets the first halves of its four, and then their second halves.
constexpr uint16_t split_source(int index) { return index / 8 * 8 + index % 4 * 2 + index % 8 / 4; }

MEGAMOE_INLINE Bytes split_if(bool split, Bytes packs) {
  return split ? shuffle<uint16_t, split_source>(packs) : packs;
}

// One vector of codes from each of kLanes columns becomes kLanes vectors of packs. With 16-bit
// `Part`s, the same shuffles give split packs.
template <class Part>
MEGAMOE_INLINE void transpose_square(const uint8_t* codes, int64_t stride, Packs* packs, int vector,
                                     Cursor& cursor) {
  // Piece p of columns[c][j] holds packs 4j to 4j + 3 of column 4p + c.
  Bytes columns[4][kPieces];
  MEGAMOE_UNROLL for (int c = 0; c < 4; ++c, codes += stride) {
    // Or the compiler would keep every column's offset, and spill most of them.
    asm("" : "+r"(codes));
    for (int p = 0; p < kPieces; ++p) columns[c][p] = load<Bytes>(codes + 4 * p * stride);
    transpose_pieces(columns[c]);
  }
  MEGAMOE_UNROLL for (int j = 0; j < kPieces; ++j, packs += 4) {
    cursor.advance<kPrefetchedPerFour>();
    const Bytes a = columns[0][j], b = columns[1][j], c = columns[2][j], d = columns[3][j];
    const Bytes even[] = {zip<Part, 0>(a, c), zip<Part, 1>(a, c)};
    const Bytes odd[] = {zip<Part, 0>(b, d), zip<Part, 1>(b, d)};
    MEGAMOE_UNROLL for (int half = 0; half < 2; ++half) {
      packs[2 * half][vector] = zip<Part, 0>(even[half], odd[half]);
      packs[2 * half + 1][vector] = zip<Part, 1>(even[half], odd[half]);
    }
  }
}

// Where each run is a column. Reads kPanelColumns runs of `bytes`, which is whole vectors.
template <class Part>
MEGAMOE_OUTLINE void pack_columns(const uint8_t* start, int64_t stride, int bytes, Packs* packs,
                                  Prefetcher& prefetcher) {
  Cursor cursor(prefetcher);
  for (int vector = 0; vector < kPanelVectors; ++vector) {
    const uint8_t* codes = start + vector * kLanes * stride;
    for (int first = 0; first < bytes; first += kVectorBytes) {
      transpose_square<Part>(codes + first, stride, packs + first / sizeof(uint32_t), vector,
                             cursor);
    }
  }
}

// A byte for each of a panel's columns, from its 4-bit codes at one depth. Those fill half a
// vector, and the other half may lie in a cache line that nobody has requested.
MEGAMOE_INLINE Words spread_nibbles(const uint8_t* codes) {
  const Words pairs = __builtin_convertvector((load<Vector<uint8_t, 2 * kLanes>>(codes)), Words);
  return (pairs | pairs << 4) & 0x0F0F;
}

// Gives each of a panel's columns an element of `kJoined` bits, from as many depths as fill it.
template <int kBits, int kJoined>
MEGAMOE_INLINE void join_depths(const uint8_t* codes, int64_t stride, Bytes* joined) {
  constexpr int kVectors = kJoined / 8;
  if constexpr (kJoined == kBits) {
    for (int i = 0; i < kVectors; ++i) joined[i] = load<Bytes>(codes + i * kVectorBytes);
  } else if constexpr (kJoined == 8) {
    joined[0] = Bytes(spread_nibbles(codes) | spread_nibbles(codes + stride) << 4);
  } else {
    using Half = std::conditional_t<kJoined == 32, uint16_t, uint8_t>;
    Bytes low[kVectors / 2], high[kVectors / 2];
    join_depths<kBits, kJoined / 2>(codes, stride, low);
    join_depths<kBits, kJoined / 2>(codes + kJoined / 2 / kBits * stride, stride, high);
    for (int i = 0; i < kVectors / 2; ++i) interleave<Half>(low[i], high[i], joined + 2 * i);
  }
}

// Where each run is a depth. Reads `depth` runs of kPanelColumns codes, in whole vectors.
template <int kBits>
MEGAMOE_OUTLINE void pack_depths(const uint8_t* codes, int64_t stride, int depth, bool split,
                                 Packs* packs, Prefetcher& prefetcher) {
  Cursor cursor(prefetcher);
  for (int first = 0; first < depth; first += 32 / kBits, ++packs) {
    cursor.advance<kPrefetchedPerFour>();
    Packs joined;
    join_depths<kBits, 32>(codes + first * stride, stride, joined);
    MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
      (*packs)[vector] = split_if(split, joined[vector]);
    }
  }
}

// A panel's depth is a multiple of this: whole turns of the inner loop, and whole groups.
constexpr int depth_multiple(const Weights& matrix) {
  return !matrix.scales ? 8 : matrix.group == kNvfp4Group ? kNvfp4Group : kMinGroup;
}

MEGAMOE_INLINE void pack_runs(const Weights& matrix, const uint8_t* start, int64_t stride, int runs,
                              int bytes, bool split, Packs* packs, Prefetcher& prefetcher) {
  if (!matrix.depth_first) {
    const auto pack = split ? pack_columns<uint16_t> : pack_columns<uint32_t>;
    return pack(start, stride, bytes, packs, prefetcher);
  }
  const int bits = bits_of(matrix.dtype);
  if (bits == 32) return pack_depths<32>(start, stride, runs, split, packs, prefetcher);
  if (bits == 16) return pack_depths<16>(start, stride, runs, split, packs, prefetcher);
  if (bits == 8) return pack_depths<8>(start, stride, runs, split, packs, prefetcher);
  if (bits == 4) return pack_depths<4>(start, stride, runs, split, packs, prefetcher);
  no_case_for(matrix.dtype);
}

// A weight gradient's depths are ragged in every group, so it pays to copy only the last few.
MEGAMOE_OUTLINE void pack_padded(const Weights& matrix, const Window& window, int runs, int bytes,
                                 bool split, Packs* packs, Prefetcher& prefetcher) {
  constexpr int kDepthsInAnyPack = 8;
  int in_place = matrix.depth_first ? window.runs / kDepthsInAnyPack * kDepthsInAnyPack : 0;
  if (!window.can_read(in_place, bytes)) in_place = 0;
  const auto [start, stride] = std::pair(window.start, window.stride);
  if (in_place > 0) pack_runs(matrix, start, stride, in_place, bytes, split, packs, prefetcher);
  alignas(Bytes) uint8_t rest[kScaleBlock * sizeof(Packs)];
  std::memset(rest, 0, (runs - in_place) * bytes);
  for (int run = in_place; run < window.runs; ++run) {
    std::memcpy(rest + (run - in_place) * bytes, start + run * stride, window.run_bytes);
  }
  packs += in_place * bits_of(matrix.dtype) / 32;
  pack_runs(matrix, rest, bytes, runs - in_place, bytes, split, packs, prefetcher);
}

// Fills `packs` from an area of at most a panel's size, with zeros up to `depth`. Unless the matrix
// is depth-first, it writes whole vectors of each column.
MEGAMOE_INLINE void pack(const Weights& matrix, const Area& area, int depth, bool split,
                         Packs* packs, Prefetcher& prefetcher) {
  const Window window = codes_in(matrix, area);
  const int runs = matrix.depth_first ? depth : kPanelColumns;
  const int codes_in_run = matrix.depth_first ? kPanelColumns : depth;
  const int bytes = round_up(codes_in_run * bits_of(matrix.dtype) / 8, kVectorBytes);
  // What lies beside the area only reaches packs or lanes that nobody uses.
  if (depth == area.depth && window.can_read(runs, bytes)) {
    return pack_runs(matrix, window.start, window.stride, runs, bytes, split, packs, prefetcher);
  }
  pack_padded(matrix, window, runs, bytes, split, packs, prefetcher);
}

}  // namespace
}  // namespace megamoe::cpu
