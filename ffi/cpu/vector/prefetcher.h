// Requests a window of memory into the cache, a little at a time.
//
// Panels read a matrix in short runs, which no hardware prefetcher follows. So the loops that work
// on one part of the matrix also advance through the next, until they reach its end.
#pragma once

#include <span>

#include "cpu/product.h"
#include "cpu/vector/vector.h"
#include "cpu/window.h"

namespace megamoe::cpu {

// As it starts, it has nothing to request.
struct Prefetcher {
  uintptr_t next_run = 0, run_end = 0, address = 0;
  int64_t stride = 0, run_bytes = 0, runs_left = 0, stream_stride = 0;
};

namespace {

// Memory serves several streams faster than one. But each costs an instruction in every turn of a
// loop, and with narrow vectors a turn is short.
constexpr int kStreams = kPieces;

// As `__builtin_prefetch` has them.
constexpr int kForReading = 0, kReadOnce = 0, kIntoL2 = 2, kIntoL1 = 3;

// It advances through `kStreams` equal parts of the window at once.
inline Prefetcher prefetcher_of(const Window& window) {
  const int64_t runs = ceil_div(window.runs, kStreams);
  const bool is_one_run = window.stride == window.run_bytes;
  return {.next_run = reinterpret_cast<uintptr_t>(window.start),
          .stride = window.stride,
          .run_bytes = is_one_run ? window.run_bytes * runs : window.run_bytes,
          .runs_left = is_one_run ? 1 : runs,
          .stream_stride = window.runs / kStreams * window.stride};
}

// A loop's hold on a prefetcher, which keeps the address in a register.
class Cursor {
 public:
  MEGAMOE_INLINE explicit Cursor(Prefetcher& owner)
      : owner_(owner), address_(owner.address), stream_stride_(owner.stream_stride) {}
  MEGAMOE_INLINE ~Cursor() { owner_.address = address_; }

  template <int kBytes, int kLevel = kIntoL2>
  MEGAMOE_INLINE void advance() {
    if (address_ >= owner_.run_end) [[unlikely]] {
      if (owner_.runs_left == 0) return;
      start_next_run();
    }
    for (int offset = 0; offset < kBytes / kStreams; offset += kCacheLine) {
      for (int stream = 0; stream < kStreams; ++stream) {
        const uintptr_t address = address_ + stream * stream_stride_ + offset;
        __builtin_prefetch(reinterpret_cast<const void*>(address), kForReading, kLevel);
      }
    }
    address_ += kBytes / kStreams;
  }

 private:
  MEGAMOE_INLINE void start_next_run() {
    address_ = owner_.next_run / kCacheLine * kCacheLine;
    owner_.run_end = round_up(owner_.next_run + owner_.run_bytes, kCacheLine);
    owner_.next_run += owner_.stride;
    --owner_.runs_left;
  }

  Prefetcher& owner_;
  uintptr_t address_;
  const int64_t stream_stride_;
};

// Takes the first of that many parts off the bytes, and requests it.
MEGAMOE_INLINE void request_share(std::span<const uint8_t>& bytes, size_t parts) {
  if (bytes.empty()) return;
  const size_t share = bytes.size() / parts;
  prefetch(bytes.data(), 0, share);
  bytes = bytes.subspan(share);
}

// Outside any other loop.
template <int kLevel = kIntoL2>
MEGAMOE_INLINE void request(Prefetcher& prefetcher, int bytes) {
  constexpr int kBytesAtOnce = kStreams * kCacheLine;
  Cursor cursor(prefetcher);
  for (int done = 0; done < bytes; done += kBytesAtOnce) cursor.advance<kBytesAtOnce, kLevel>();
}

}  // namespace
}  // namespace megamoe::cpu
