// The types of the weights' codes, and what each code is worth.
#pragma once

#include <array>

#include "cpu/vector/conversions.h"

namespace megamoe::cpu {
namespace {

template <Dtype kType>
struct Codes {
  static constexpr Dtype kDtype = kType;
};

using F32Codes = Codes<Dtype::kF32>;
using Bf16Codes = Codes<Dtype::kBf16>;
using F16Codes = Codes<Dtype::kF16>;
using E4m3Codes = Codes<Dtype::kE4m3>;
using Int8Codes = Codes<Dtype::kS8>;

// A 4-bit type is a table: a code is worth its integer times `kUnit`.
struct Int4Codes : Codes<Dtype::kS4> {
  static constexpr int kIntegers[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
  static constexpr float kUnit = 1;
};

struct E2m1Codes : Codes<Dtype::kE2m1> {
  static constexpr int kIntegers[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  static constexpr float kUnit = 0.5;
};

template <class C>
concept FourBit = bits_of(C::kDtype) == 4;

template <class T, int kSize, class Entry>
constexpr std::array<T, kSize> tabulate(Entry entry) {
  std::array<T, kSize> table;
  for (int index = 0; index < kSize; ++index) table[index] = entry(index);
  return table;
}

}  // namespace
}  // namespace megamoe::cpu
