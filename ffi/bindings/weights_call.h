// Reads a stack of weight matrices from a call.
#pragma once

#include "bindings/call.h"
#include "common/weights.h"

namespace megamoe {

// From the operands `name` and, unless those are floats, `name`.scale. `leading` is the shape of
// the stack. The shape of the scales says how many weights share one.
Weights read_weights(Call& call, const std::string& name, const Shape& leading, int columns,
                     int depth, bool depth_first);

// `leading`, then `trailing`.
Shape stacked(Shape leading, const Shape& trailing);

}  // namespace megamoe
