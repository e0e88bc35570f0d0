// Requests a window of memory into the cache, a little at a time.
#pragma once

#include <cstdint>
#include <utility>

#include "cpu/window.h"

namespace megamoe::cpu {

inline constexpr int kCacheLine = 64;

// Panels read a matrix in short runs, which no hardware prefetcher follows. So the loops that work
// on one part of the matrix also advance through the next, until they reach its end.
class Prefetcher {
 public:
  // Has nothing to request.
  Prefetcher() = default;

  // Advances through that many equal parts of the window at once. So must its cursors.
  Prefetcher(const Window& window, int streams)
      : run_(reinterpret_cast<uintptr_t>(window.start)),
        stride_(window.stride),
        run_bytes_(window.run_bytes),
        runs_left_(ceil_div(window.runs, streams)),
        stream_stride_(window.runs / streams * stride_) {
    if (stride_ == run_bytes_) run_bytes_ *= runs_left_, runs_left_ = 1;
  }

  // A loop's hold on the prefetcher, which keeps the address in a register.
  template <int kStreams>
  class Cursor {
   public:
    [[gnu::always_inline]] explicit Cursor(Prefetcher& owner)
        : owner_(owner), address_(owner.address_), stream_stride_(owner.stream_stride_) {}
    [[gnu::always_inline]] ~Cursor() { owner_.address_ = address_; }

    template <int kBytes>
    [[gnu::always_inline]] void advance() {
      if (address_ >= owner_.run_end_) [[unlikely]] {
        if (owner_.runs_left_ == 0) return;
        address_ = owner_.next_run();
      }
      for (int offset = 0; offset < kBytes / kStreams; offset += kCacheLine) {
        for (int stream = 0; stream < kStreams; ++stream) {
          request(address_ + stream * stream_stride_ + offset);
        }
      }
      address_ += kBytes / kStreams;
    }

   private:
    Prefetcher& owner_;
    uintptr_t address_;
    const int64_t stream_stride_;
  };

 private:
  [[gnu::always_inline]] static uintptr_t line_of(uintptr_t address) {
    return address / kCacheLine * kCacheLine;
  }

  [[gnu::always_inline]] static void request(uintptr_t address) {
    constexpr int kForReading = 0, kIntoL2 = 2;
    __builtin_prefetch(reinterpret_cast<const void*>(address), kForReading, kIntoL2);
  }

  [[gnu::always_inline]] uintptr_t next_run() {
    run_end_ = round_up(run_ + run_bytes_, kCacheLine);
    --runs_left_;
    return line_of(std::exchange(run_, run_ + stride_));
  }

  uintptr_t run_ = 0, run_end_ = 0, address_ = 0;
  int64_t stride_ = 0, run_bytes_ = 0, runs_left_ = 0, stream_stride_ = 0;
};

}  // namespace megamoe::cpu
