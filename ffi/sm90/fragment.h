// A thread's share of a wgmma's result, which has 64 rows.
#pragma once

#include "hardware.h"

namespace megamoe {

inline constexpr int kWarpRows = 16;
inline constexpr int kWarpgroupRows = 64;

// With this lane, each use works out its addresses anew, and no registers are spent to keep them.
DEVICE unsigned own_lane() { return hw::from_here_on(hw::lane_idx()) % unsigned{hw::kWarpSize}; }

// Each thread holds two rows, 8 apart, and in each a pair of neighbours out of every 8 columns.
// Four adjacent lanes hold a whole row.

// The first value of a pair in the thread's row 0 or 1.
constexpr int value_idx(int pair, int row) { return 4 * pair + 2 * row; }
// Whether a value is in the thread's row 0 or 1.
constexpr int row_of_value(int value) { return value / 2 % 2; }

// Within the warp's rows, and within the wgmma's columns.
DEVICE int fragment_row(int row, int lane = hw::lane_idx()) { return lane / 4 + 8 * row; }
DEVICE int fragment_column(int pair, int lane = hw::lane_idx()) {
  return 8 * pair + 2 * (lane % 4);
}

}  // namespace megamoe
