// Prefetching, as it suits this vector width.
#pragma once

#include "cpu/prefetcher.h"
#include "cpu/vector/vector.h"

namespace megamoe::cpu {
namespace {

// Memory serves several streams faster than one. But each costs an instruction in every turn of a
// loop, and with narrow vectors a turn is short.
constexpr int kStreams = kPieces;

using Cursor = Prefetcher::Cursor<kStreams>;

// What the walk over one slab fetches of the next.
struct Lookahead {
  Prefetcher codes, scales;

  Lookahead(const Weights& matrix, const Area& slab) : codes(codes_in(matrix, slab), kStreams) {
    if (matrix.scales) scales = Prefetcher(scales_in(matrix, slab), kStreams);
  }

  // A few lines for each panel do better than one long burst.
  MEGAMOE_INLINE void request_scales(int bytes) {
    constexpr int kBytesAtOnce = kStreams * kCacheLine;
    for (Cursor cursor(scales); bytes > 0; bytes -= kBytesAtOnce) cursor.advance<kBytesAtOnce>();
  }
};

}  // namespace
}  // namespace megamoe::cpu
