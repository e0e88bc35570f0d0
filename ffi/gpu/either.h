// Turns a value that is known at run time into a constant, so that no loop inside tests it.
// Each function calls body(std::integral_constant).
#pragma once

#include <type_traits>

#include "common/dtype.h"
#include "hardware.h"

namespace megamoe {

template <auto kFirst, auto kSecond, class Body>
DEVICE void with_either(decltype(kFirst) value, Body&& body) {
  if (value == kFirst) {
    body(std::integral_constant<decltype(kFirst), kFirst>{});
  } else {
    body(std::integral_constant<decltype(kFirst), kSecond>{});
  }
}

template <class Body>
DEVICE void with_16_bit(Dtype dtype, Body&& body) {
  with_either<Dtype::kBf16, Dtype::kF16>(dtype, body);
}

template <class Body>
DEVICE void with_wide_float(Dtype dtype, Body&& body) {
  if (dtype == Dtype::kF32) {
    body(std::integral_constant<Dtype, Dtype::kF32>{});
  } else {
    with_16_bit(dtype, body);
  }
}

}  // namespace megamoe
