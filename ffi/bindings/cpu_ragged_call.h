// Reads what only the CPU adds to the grouped products. jax_megamoe/ragged writes these calls.
#pragma once

#include "bindings/call.h"
#include "cpu/ragged.h"

namespace megamoe {

cpu::UpdatedDot read_updated_dot(Call& call);
cpu::TakeRows read_take_rows(Call& call);

}  // namespace megamoe
