// Reads the calls that jax_megamoe/ragged/kernel.py makes, and checks all that protects memory.
#pragma once

#include "bindings/call.h"
#include "common/ragged_problem.h"

namespace megamoe {

RaggedDot read_ragged_dot(Call& call);
RaggedOuter read_ragged_outer(Call& call);

}  // namespace megamoe
