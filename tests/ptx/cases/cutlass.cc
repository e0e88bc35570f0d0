// Calibrates the executor: if it misread wgmma, TMA or mbarriers, CUTLASS's GEMMs would be wrong.
#include "cases.h"
#include "cutlass_gemms.h"

namespace megamoe::cases {
namespace {

void run(const CutlassGemm& gemm, Comparison& comparison) {
  const int m = 208, n = 144, k = 592;
  const Array a = random_codes(gemm.a, m * k), b = random_codes(gemm.b, n * k), d(kF32, m * n);
  gemm.run(a.data, b.data, d.floats(), m, n, k);
  executor::synchronize();

  const Doubles a_values = a.values(), b_values = b.values();
  Doubles want(d.size);
  for (int row = 0; row < m; ++row) {
    for (int column = 0; column < n; ++column) {
      for (int depth = 0; depth < k; ++depth) {
        want[row * n + column] +=
            a_values[gemm.a_mn_major ? depth * m + row : row * k + depth] *
            b_values[gemm.b_mn_major ? depth * n + column : column * k + depth];
      }
    }
  }
  comparison.add(d, want);
}

}  // namespace

void cutlass_cases() {
  for (const CutlassGemm& gemm : cutlass_gemms()) {
    run_case(concat("cutlass ", gemm.name), kExact,
             [&](Comparison& comparison) { run(gemm, comparison); });
  }
}

}  // namespace megamoe::cases
