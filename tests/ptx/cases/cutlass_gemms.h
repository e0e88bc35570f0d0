// GEMMs from CUTLASS, which no one here wrote and which many run on H100s.
#pragma once

#include <vector>

#include "common/dtype.h"

namespace megamoe::cases {

// d[m, n] = a * b^T. The operands lie as [m, k] and [n, k], or if MN-major as [k, m] and [k, n].
struct CutlassGemm {
  const char* name;
  Dtype a, b;
  bool a_mn_major, b_mn_major;
  void (*run)(const void* a, const void* b, float* d, int m, int n, int k);
};

std::vector<CutlassGemm> cutlass_gemms();

}  // namespace megamoe::cases
