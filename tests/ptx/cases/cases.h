// A case launches kernels on the executor, and compares their results with float64.
#pragma once

#include <cmath>

#include "executor/executor.h"
#include "inputs.h"

namespace megamoe::cases {

// The largest error of any element and the root mean square of all, each over the reference's root
// mean square.
struct Errors {
  double max, rms;
};
inline constexpr Errors kExact = {2e-5, 2e-6};  // For results in f32.
// The reference rounds where the kernel should, so only a few near-ties may fall the other way.
inline constexpr Errors kRounded = {4e-2, 1e-3};

class Comparison {
 public:
  void add(const Array& got, const Doubles& want) {
    require(got.size == want.size(), "the reference has another size");
    for (size_t idx = 0; idx < want.size(); ++idx) {
      const double expected = got.dtype == kF32 ? want[idx] : rounded(got.dtype, want[idx]);
      const double error = std::abs(got[idx] - expected);
      worst_ = std::isnan(error) ? INFINITY : std::max(worst_, error);
      error_squares_ += error * error;
      reference_squares_ += expected * expected;
    }
    count_ += want.size();
  }

  // Both are NaN if nothing was compared.
  Errors errors() const {
    return {worst_ / std::sqrt(reference_squares_ / count_),
            std::sqrt(error_squares_ / reference_squares_)};
  }

 private:
  double worst_ = 0, error_squares_ = 0, reference_squares_ = 0, count_ = 0;
};

// Runs `body` if the command line asks for it, and prints its line. A name starts with its op.
void run_case(const std::string& name, Errors limits, const std::function<void(Comparison&)>& body);

void driver_cases();
void cutlass_cases();
void matmul_cases();
void moe_cases();
void ragged_cases();

}  // namespace megamoe::cases
