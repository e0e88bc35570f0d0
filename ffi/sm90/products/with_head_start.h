// A product that tells another warpgroup when its first steps are done.
//
// Warpgroups that share a tile reach its epilogue together, and the tensor cores idle. If the
// second starts late, each multiplies during part of the other's epilogue.
#pragma once

#include "hardware.h"

namespace megamoe {

inline constexpr int kHeadStartSteps = 2;

template <class Product>
struct WithHeadStart {
  static constexpr bool kOverlapsSteps = Product::kOverlapsSteps;

  Product product;
  hw::Barrier& taken;
  int steps_left;  // 0 for the warpgroup that follows.

  template <class... Arguments>
  DEVICE void multiply(Arguments&&... arguments) {
    product.multiply(arguments...);
    if (--steps_left == 0 && hw::elect_one()) hw::arrive(taken);
  }
};

}  // namespace megamoe
