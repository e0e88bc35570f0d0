// The steps of every op, at the vector width of the including file.
#pragma once

#include "cpu/vector/dequantize.h"
#include "cpu/vector/matmul_steps.h"
#include "cpu/vector/moe_steps.h"
#include "cpu/vector/outer_steps.h"

namespace megamoe::cpu {
namespace {

// `Isa` multiplies in f32.
template <class Isa>
constexpr Steps kSteps = {
    .store_token = store_token,
    .gate_and_up = gate_and_up,
    .down = down,
    .combine_token = combine_token,
    .store_row = store_row,
    .multiply_tile = multiply_tile,
    .dequantizing = dequantizing<Isa, E4m3Codes, Int8Codes, Int4Codes, E2m1Codes>,
    .outer_tile = outer_tile,
};

}  // namespace
}  // namespace megamoe::cpu
