// Narrow floating-point formats on a host.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "common/dtype.h"

namespace megamoe::interpret {

struct FloatFormat {
  int exponent_bits, fraction_bits;
  bool has_infinity;  // e4m3 has none: it saturates, and its only NaN is all ones.

  constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  constexpr uint32_t sign() const { return 1u << (exponent_bits + fraction_bits); }
  constexpr uint32_t nan() const { return sign() - 1; }
  // The code that any larger magnitude becomes.
  constexpr uint32_t overflow() const {
    return has_infinity ? sign() - (1u << fraction_bits) : nan() - 1;
  }

  float decode(uint32_t code) const {
    const uint32_t magnitude = code & nan(), exponent = magnitude >> fraction_bits;
    if (magnitude > overflow()) return NAN;
    const uint32_t fraction = magnitude - ((std::max(exponent, 1u) - 1) << fraction_bits);
    float value = std::ldexp(fraction, int(std::max(exponent, 1u)) - bias() - fraction_bits);
    if (has_infinity && magnitude == overflow()) value = INFINITY;
    return code & sign() ? -value : value;
  }

  // To nearest, ties to even.
  uint32_t encode(double value) const {
    if (std::isnan(value)) return nan();
    const int field = std::bit_cast<uint64_t>(value) >> 52 & 0x7ff;
    const int exponent = std::clamp(field - 1023, 1 - bias(), 1 + bias());
    const double unit = std::bit_cast<double>(uint64_t(1023 + fraction_bits - exponent) << 52);
    const double code =
        std::rint(std::fabs(value) * unit) + ((exponent + bias() - 1) << fraction_bits);
    return uint32_t(std::min<double>(code, overflow())) | (std::signbit(value) ? sign() : 0);
  }
};

inline constexpr FloatFormat kE4m3 = {4, 3, false}, kE5m2 = {5, 2, true};
inline constexpr FloatFormat kF16 = {5, 10, true}, kBf16 = {8, 7, true};

// The value of every code of an 8-bit or 16-bit type.
const float* decoding_table(Dtype type);

// a * b + c in each half of the words, which hold two f16 or bf16 values. It rounds once.
uint32_t fused_multiply_add(Dtype type, uint32_t a, uint32_t b, uint32_t c);

}  // namespace megamoe::interpret
