// Requests a window of memory in address order, a little at a time.
#pragma once

#include <cstdint>

#include "cpu/window.h"

namespace megamoe::cpu {

inline constexpr int kCacheLine = 64;

// Panels read a matrix in short runs, which no hardware prefetcher follows. So every loop that
// works on one part of the matrix also advances through the next.
class Prefetcher {
 public:
  explicit Prefetcher(const Window& window)
      : run_(reinterpret_cast<uintptr_t>(window.start)),
        stride_(window.stride),
        run_bytes_(window.run_bytes),
        runs_left_(window.runs - 1) {
    if (stride_ == run_bytes_) run_bytes_ *= window.runs, runs_left_ = 0;
    address_ = start_run();
  }

  // A loop's hold on the prefetcher, which keeps the address in a register.
  class Cursor {
   public:
    [[gnu::always_inline]] explicit Cursor(Prefetcher& owner)
        : owner_(owner), address_(owner.address_) {}
    [[gnu::always_inline]] ~Cursor() { owner_.address_ = address_; }

    template <int kBytes>
    [[gnu::always_inline]] void advance() {
      constexpr int kForReading = 0, kIntoL2 = 2;
      for (int offset = 0; offset < kBytes; offset += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(address_ + offset), kForReading, kIntoL2);
      }
      address_ += kBytes;
      if (address_ >= owner_.run_end_) [[unlikely]]
        address_ = owner_.next_run();
    }

   private:
    Prefetcher& owner_;
    uintptr_t address_;
  };

  void request_all() {
    for (Cursor cursor(*this); runs_left_ >= 0;) cursor.advance<kCacheLine>();
  }

 private:
  [[gnu::always_inline]] uintptr_t start_run() {
    run_end_ = round_up(run_ + run_bytes_, kCacheLine);
    return run_ / kCacheLine * kCacheLine;
  }

  // After the last it repeats that one, which is harmless.
  [[gnu::always_inline]] uintptr_t next_run() {
    if (runs_left_-- > 0) run_ += stride_;
    return start_run();
  }

  uintptr_t run_, run_end_, address_;
  int64_t stride_, run_bytes_, runs_left_;
};

}  // namespace megamoe::cpu
