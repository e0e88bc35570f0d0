// Arrays in the executor's device memory. CUDA's host headers round the numbers here, and the
// executor's own code rounds them there.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "common/dtype.h"

namespace megamoe::cases {

using enum Dtype;
using Doubles = std::vector<double>;

uint32_t encode(Dtype dtype, double value);
double decode(Dtype dtype, uint32_t bits);
inline double rounded(Dtype dtype, double value) { return decode(dtype, encode(dtype, value)); }
std::string short_name(Dtype dtype);

// It has an allocation of its own, which lasts until the end of the case. The default one is
// absent.
struct Array {
  Dtype dtype = kF32;
  size_t size = 0;
  uint8_t* data = nullptr;

  Array() = default;
  Array(Dtype dtype, size_t size);
  Array(Dtype dtype, size_t size, const std::function<double(size_t)>& value_at);

  double operator[](size_t idx) const;
  double or_else(size_t idx, double absent) const { return data ? (*this)[idx] : absent; }
  Doubles values() const;
  float* floats() const { return reinterpret_cast<float*>(data); }
  int32_t* ints() const { return reinterpret_cast<int32_t*>(data); }
};

inline const int32_t* device_int(int value) {
  return Array(kS32, 1, [=](size_t) { return value; }).ints();
}

}  // namespace megamoe::cases
