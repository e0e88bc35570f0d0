// Memory from XLA for the length of a call. It is not zeroed.
#pragma once

#include <cstdint>

#include "common/require.h"

namespace megamoe {

struct Scratch {
  uint8_t* data;
  int64_t bytes;

  void require_at_least(int64_t needed) const {
    require(needed <= bytes, "the call needs ", needed, " bytes of scratch, got ", bytes);
  }
};

}  // namespace megamoe
