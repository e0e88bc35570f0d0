// The ops of the CPU kernel, and what they run on. docs/internals/cpu.md explains their method.
#pragma once

#include <cstdint>
#include <optional>

#include "common/scratch.h"
#include "cpu/instruction_sets.h"
#include "cpu/threads.h"

namespace megamoe::cpu {

inline constexpr int kMaxMatmulWidth = 1 << 24;

inline void require_widths(int first, int second) {
  require(first <= kMaxMatmulWidth && second <= kMaxMatmulWidth, "it takes widths up to ",
          kMaxMatmulWidth, ", got ", first, " and ", second);
}

// x @ w, where w is a stack with a matrix for each group of rows.
struct Factors {
  Input x;
  Weights w;
};

// y = x @ w + second + update + addend. Rows past the last group are zero. A plain matmul has one
// group.
struct MatmulProblem : Factors {
  Groups groups;
  Output y;  // Also in int32, for the exact product of 8-bit integers, with scales of 1.
  const int32_t* layer;  // One index into w, [layers, groups, ...]. It is clamped.
  int num_layers = 1;
  std::optional<Factors> second;    // Like the first.
  std::optional<Factors> update;    // Floats of another depth, without layers.
  const float* addend = nullptr;    // [rows, w.columns]
  int64_t addend_stride = 0;        // 0 where one row serves all.
  ActivationGradient through = {};  // With one, y is up's gradient.
};

// Enough for every instruction set and any number of threads. They throw for a call they lack.
int64_t scratch_bytes(const MoeProblem& problem);
int64_t scratch_bytes(const MatmulProblem& problem);
int64_t scratch_bytes(const RaggedOuter& problem);

// Hands out the scratch, array by array.
class Arena {
 public:
  // Aligning an array wastes less than this.
  static constexpr int kSlack = kCacheLine;

  explicit Arena(Scratch scratch) : free_(scratch.data) {}

  template <class T>
  T* take(int64_t count) {
    uint8_t* start = free_ + -reinterpret_cast<uintptr_t>(free_) % kCacheLine;
    free_ = start + count * sizeof(T);
    return reinterpret_cast<T*>(start);
  }

  Rows take_rows(const Product& product, int count, int width, bool with_sums) {
    const int64_t blocks = int64_t{count} * ceil_div(width, kScaleBlock);
    return {&product, take<uint8_t>(blocks * product.row_block_bytes), count, with_sums};
  }

  // The most that one row takes, with any product.
  static constexpr int64_t row_bytes(int64_t width) {
    return ceil_div(width, kScaleBlock) * sizeof(RowBlock<float>);
  }

 private:
  uint8_t* free_;
};

// What a call runs on. Its scratch has at least `scratch_bytes`.
struct Resources {
  const InstructionSet& isa;
  Threads threads;
  Scratch scratch;
};

void run(const MoeProblem& problem, const Resources& resources);
void run(const MatmulProblem& problem, const Resources& resources);
void run(const RaggedOuter& problem, const Resources& resources);

}  // namespace megamoe::cpu
