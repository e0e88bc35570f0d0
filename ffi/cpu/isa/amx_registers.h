// AMX's eight registers, of 16 rows of 64 bytes each. Intel calls them tiles.
//
// The compilers' intrinsics take a register's number only as a literal, and GCC's do not tell the
// optimiser which memory they read.
#pragma once

#include "cpu/vector/vector.h"

namespace megamoe::cpu {
namespace {
namespace amx {

constexpr int kRows = 16, kDepth = 32;

// Gives every register its full size. Other libraries use the same threads, so no setting lasts.
void acquire() {
  // In the layout that Intel's manual gives for LDTILECFG.
  static constexpr struct {
    uint8_t palette = 1, zeros[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kShapes;
  asm volatile("ldtilecfg %0" ::"m"(kShapes));
}

// Until this, each switch of threads saves 8 KiB more.
void release() { asm volatile("tilerelease"); }

template <int kRegister>
MEGAMOE_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kRegister));
}

template <int kRegister>
MEGAMOE_INLINE void load(const void* rows, int64_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(rows), "r"(stride), "i"(kRegister) : "memory");
}

template <int kRegister>
MEGAMOE_INLINE void store(void* rows, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(rows), "r"(stride), "i"(kRegister) : "memory");
}

// Each row of the sums gains that row of the inputs times the weights, which are in pairs of
// depths.
template <int kSums, int kInputs, int kWeights>
MEGAMOE_INLINE void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kWeights));
}

}  // namespace amx
}  // namespace
}  // namespace megamoe::cpu
