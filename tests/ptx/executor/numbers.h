// The bits of integers and floats. It shares no code with CUDA's headers or with the interpreter.
#pragma once

#include "program.h"

namespace executor {

inline uint64_t low_bits(uint64_t value, int bits) {
  return bits >= 64 ? value : value & ((uint64_t{1} << bits) - 1);
}

// To 64 bits, with the sign of a signed integer.
inline uint64_t extend(uint64_t value, Type type) {
  if (!type.is_signed || type.is_float()) return low_bits(value, type.bits);
  return int64_t(value << (64 - type.bits)) >> (64 - type.bits);
}

float to_float(Float kind, uint32_t bits);
// To nearest even.
uint32_t from_double(Float kind, double value, bool saturate = false);

}  // namespace executor
