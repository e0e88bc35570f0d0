// A few vectors that take each step of a calculation together.
//
// An activation is one long chain of dependent steps, and a processor cannot look far enough ahead
// to overlap the chains of several vectors by itself.
#pragma once

#include <concepts>

#include "cpu/vector/vector.h"

namespace megamoe::cpu {
namespace {

constexpr int kBundleVectors = 4, kBundleLanes = kBundleVectors * kLanes;

struct Bundle {
  Floats vectors[kBundleVectors];

  Bundle() = default;

  MEGAMOE_INLINE Bundle(float value) {
    MEGAMOE_UNROLL for (Floats& vector : vectors) vector = splat(value);
  }

  static MEGAMOE_INLINE Bundle from(const float* values) {
    Bundle x;
    MEGAMOE_UNROLL for (int i = 0; i < kBundleVectors; ++i) {
      x.vectors[i] = load<Floats>(values + i * kLanes);
    }
    return x;
  }

  MEGAMOE_INLINE void store_to(float* values) const {
    MEGAMOE_UNROLL for (int i = 0; i < kBundleVectors; ++i) store(values + i * kLanes, vectors[i]);
  }
};

template <class Function, std::same_as<Bundle>... Inputs>
MEGAMOE_INLINE Bundle each(Function function, const Inputs&... inputs) {
  Bundle x;
  MEGAMOE_UNROLL for (int i = 0; i < kBundleVectors; ++i) {
    x.vectors[i] = function(inputs.vectors[i]...);
  }
  return x;
}

MEGAMOE_INLINE Bundle operator+(const Bundle& a, const Bundle& b) {
  return each([](Floats a, Floats b) { return a + b; }, a, b);
}

MEGAMOE_INLINE Bundle operator-(const Bundle& a, const Bundle& b) {
  return each([](Floats a, Floats b) { return a - b; }, a, b);
}

MEGAMOE_INLINE Bundle operator*(const Bundle& a, const Bundle& b) {
  return each([](Floats a, Floats b) { return a * b; }, a, b);
}

MEGAMOE_INLINE Bundle operator/(const Bundle& a, const Bundle& b) {
  return each([](Floats a, Floats b) { return a / b; }, a, b);
}

// It keeps a NaN.
MEGAMOE_INLINE Bundle clamp(const Bundle& x, float least, float most) {
  return each([=](Floats x) { return at_least(at_most(x, most), least); }, x);
}

}  // namespace
}  // namespace megamoe::cpu
