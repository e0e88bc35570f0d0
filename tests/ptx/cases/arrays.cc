#include "arrays.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "executor/executor.h"

namespace megamoe::cases {
namespace {

constexpr double kE2m1Values[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};

}  // namespace

uint32_t encode(Dtype dtype, double value) {
  switch (dtype) {
    case kE4m3:
      return __nv_cvt_double_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
    case kE5m2:
      return __nv_cvt_double_to_fp8(value, __NV_SATFINITE, __NV_E5M2);
    case kF16:
      return __half_raw(__double2half(value)).x;
    case kBf16:
      return __nv_bfloat16_raw(__double2bfloat16(value)).x;
    case kF32:
      return std::bit_cast<uint32_t>(float(value));
    case kE8m0:
      return 127 + std::lround(std::log2(value));
    case kE2m1:
      return (std::ranges::find(kE2m1Values, std::abs(value)) - kE2m1Values) | std::signbit(value)
                                                                                   << 3;
    default:
      return int32_t(value);
  }
}

double decode(Dtype dtype, uint32_t bits) {
  switch (dtype) {
    case kE4m3:
      return __half2float(__nv_cvt_fp8_to_halfraw(bits, __NV_E4M3));
    case kE5m2:
      return __half2float(__nv_cvt_fp8_to_halfraw(bits, __NV_E5M2));
    case kF16:
      return __half2float(__half_raw{uint16_t(bits)});
    case kBf16:
      return std::bit_cast<float>(bits << 16);
    case kF32:
      return std::bit_cast<float>(bits);
    case kE8m0:
      return std::ldexp(1, int(bits) - 127);
    case kE2m1:
      return kE2m1Values[bits & 7] * (bits & 8 ? -1 : 1);
    case kS4:
      return int8_t(bits << 4) >> 4;
    case kS8:
      return int8_t(bits);
    default:
      return int32_t(bits);
  }
}

std::string short_name(Dtype dtype) {
  const std::string name(name_of(dtype));
  const size_t underscore = name.find('_');
  return underscore == name.npos ? name : name.substr(underscore + 1, 4);
}

Array::Array(Dtype dtype, size_t size)
    : dtype(dtype),
      size(size),
      data(static_cast<uint8_t*>(executor::allocate(size * bits_of(dtype) / 8))) {}

Array::Array(Dtype dtype, size_t size, const std::function<double(size_t)>& value_at)
    : Array(dtype, size) {
  const int bytes = bytes_of(dtype);
  for (size_t idx = 0; idx < size; ++idx) {
    const uint32_t bits = encode(dtype, value_at(idx));
    if (bits_of(dtype) == 4) {
      data[idx / 2] = idx % 2 ? data[idx / 2] | bits << 4 : bits & 15;
    } else {
      std::memcpy(data + idx * bytes, &bits, bytes);
    }
  }
}

double Array::operator[](size_t idx) const {
  if (bits_of(dtype) == 4) return decode(dtype, data[idx / 2] >> idx % 2 * 4 & 15);
  uint32_t bits = 0;
  std::memcpy(&bits, data + idx * bytes_of(dtype), bytes_of(dtype));
  return decode(dtype, bits);
}

Doubles Array::values() const {
  Doubles all(size);
  for (size_t idx = 0; idx < size; ++idx) all[idx] = (*this)[idx];
  return all;
}

}  // namespace megamoe::cases
