// The steps of every op, at the vector width of the including file.
#pragma once

#include "cpu/vector/matmul_steps.h"
#include "cpu/vector/moe_steps.h"

namespace megamoe::cpu {
namespace {

constexpr Steps kSteps = {store_token, gate_and_up, down, combine_token, store_row, multiply_tile};

}  // namespace
}  // namespace megamoe::cpu
