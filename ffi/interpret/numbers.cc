#include "interpret/numbers.h"

#include <array>
#include <vector>

namespace megamoe::interpret {

const float* decoding_table(Dtype type) {
  static const auto tables = [] {
    std::array<std::vector<float>, std::size(kDtypeNames)> tables;
    const auto add = [&](Dtype type, float value) { tables[int(type)].push_back(value); };
    for (uint32_t code = 0; code < 1 << 16; ++code) {
      add(Dtype::kF16, kF16.decode(code));
      add(Dtype::kBf16, kBf16.decode(code));
      if (code > 0xff) continue;
      add(Dtype::kE4m3, kE4m3.decode(code));
      add(Dtype::kE5m2, kE5m2.decode(code));
      add(Dtype::kS8, int8_t(code));
    }
    return tables;
  }();
  return tables[int(type)].data();
}

uint32_t fused_multiply_add(Dtype type, uint32_t a, uint32_t b, uint32_t c) {
  const float* table = decoding_table(type);
  const auto half = [&](int shift) {
    const auto value = [&](uint32_t word) { return double{table[word >> shift & 0xffff]}; };
    const double exact = value(a) * value(b) + value(c);
    return (type == Dtype::kF16 ? kF16.encode(exact) : kBf16.encode(exact)) << shift;
  };
  return half(0) | half(16);
}

}  // namespace megamoe::interpret
