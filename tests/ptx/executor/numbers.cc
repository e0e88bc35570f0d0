#include "numbers.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace executor {
namespace {

struct FloatLayout {
  int exponent_bits, mantissa_bits;

  int sign_bit() const { return exponent_bits + mantissa_bits; }
  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  int top_exponent() const { return (1 << exponent_bits) - 1; }
};

FloatLayout layout_of(Float kind) {
  if (kind == Float::kF16) return {5, 10};
  if (kind == Float::kBf16) return {8, 7};
  return kind == Float::kE4m3 ? FloatLayout{4, 3} : FloatLayout{5, 2};
}

std::vector<float> every_value_of(Float kind) {
  const FloatLayout layout = layout_of(kind);
  const int hidden_bit = 1 << layout.mantissa_bits;
  std::vector<float> values;
  for (int code = 0; code < 2 << layout.sign_bit(); ++code) {
    const int exponent = code / hidden_bit & layout.top_exponent(), mantissa = code % hidden_bit;
    double value = std::ldexp(mantissa + (exponent ? hidden_bit : 0),
                              std::max(exponent, 1) - layout.bias() - layout.mantissa_bits);
    // e4m3 has no infinity, and only its last code is a NaN.
    if (exponent == layout.top_exponent() && (kind != Float::kE4m3 || mantissa == 7)) {
      value = mantissa ? NAN : INFINITY;
    }
    values.push_back(code >> layout.sign_bit() ? -value : value);
  }
  return values;
}

const auto kNarrowValues = [] {
  std::array<std::vector<float>, int(Float::kE5m2) + 1> tables;
  for (Float kind : {Float::kF16, Float::kBf16, Float::kE4m3, Float::kE5m2}) {
    tables[int(kind)] = every_value_of(kind);
  }
  return tables;
}();

}  // namespace

float to_float(Float kind, uint32_t bits) {
  return kind == Float::kF32 ? std::bit_cast<float>(bits) : kNarrowValues[int(kind)][bits];
}

uint32_t from_double(Float kind, double value, bool saturate) {
  if (kind == Float::kF32) {
    return std::isnan(value) ? 0x7fffffff : std::bit_cast<uint32_t>(float(value));
  }
  const FloatLayout layout = layout_of(kind);
  if (std::isnan(value)) return (1 << layout.sign_bit()) - 1;
  const int least = 1 - layout.bias();
  const int exponent = value == 0 ? least : std::clamp(std::ilogb(value), least, 200);
  const double code = std::nearbyint(std::ldexp(std::abs(value), layout.mantissa_bits - exponent)) +
                      ((exponent - least) << layout.mantissa_bits);
  const int overflow = kind == Float::kE4m3 ? 0x7f : layout.top_exponent() << layout.mantissa_bits;
  return std::signbit(value) << layout.sign_bit() |
         uint32_t(std::min<double>(code, overflow - saturate));
}

}  // namespace executor
