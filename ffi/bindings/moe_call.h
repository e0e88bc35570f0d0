// Reads the call that jax_megamoe/moe/kernel.py makes.
#pragma once

#include "bindings/call.h"
#include "common/moe_problem.h"

namespace megamoe {

// Checks every dtype, shape and limit, so a kernel may trust the result. The kernel itself checks
// that it has the format, and enough scratch.
MoeProblem read_moe_call(Call& call);

// From the attributes that `activation_attributes` gives.
Activation read_activation(const Call& call);

}  // namespace megamoe
