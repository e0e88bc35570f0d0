// Lays arrays out in one buffer. With a null base it only measures.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"

namespace megamoe {

class Arena {
 public:
  explicit Arena(void* base) : base_(reinterpret_cast<uintptr_t>(base)) {}

  template <class T>
  T* take(int64_t count) {
    T* array = reinterpret_cast<T*>(base_ + bytes_);
    bytes_ += round_up(count * int64_t{sizeof(T)}, kAlignment);
    return array;
  }

  int64_t bytes() const { return bytes_; }

 private:
  static constexpr int kAlignment = 256;
  uintptr_t base_;
  int64_t bytes_ = 0;
};

}  // namespace megamoe
