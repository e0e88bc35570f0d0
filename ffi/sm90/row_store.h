// Writes a math warp's 16 rows to global memory, each to an address of its own.
//
// A thread's values are scattered over a row, so they pass through shared memory and leave as
// whole 128-byte lines, which is also what NVLink carries best.
#pragma once

#include "gpu/elements.h"
#include "sm90/fragment.h"

namespace megamoe {

class RowStore {
 public:
  static constexpr int kLineBytes = 128;

  // One for each math warp.
  struct Staging {
    alignas(16) uint8_t lines[kWarpRows][kLineBytes];
  };

  // Lane r passes the address of the warp's row r, or null to leave that row out.
  DEVICE RowStore(Staging& staging, void* row) : staging_(staging), lane_(own_lane()) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      rows_[turn] = reinterpret_cast<uint8_t*>(
          hw::shuffle(reinterpret_cast<unsigned long long>(row), row_in_turn(turn)));
    }
  }

  // Stores the first `columns` columns of a fragment, from `first_column` of each row. The stored
  // part must be a multiple of 16 bytes.
  template <Dtype kType, int kValues>
  DEVICE void store(const float (&values)[kValues], int first_column, int columns) {
    constexpr int kBytes = bytes_of(kType), kPairsInLine = kLineBytes / (8 * kBytes);
    static_assert(kValues / 4 % kPairsInLine == 0, "rows leave in whole lines");
#pragma unroll
    for (int line = 0; line < kValues / 4 / kPairsInLine; ++line) {
#pragma unroll
      for (int pair = 0; pair < kPairsInLine; ++pair) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const int idx = value_idx(line * kPairsInLine + pair, row);
          const auto packed = pack<kType>(values[idx], values[idx + 1]);
          *staged<decltype(pack<kType>(0, 0))>(fragment_row(row, lane_),
                                               fragment_column(pair, lane_) * kBytes) = packed;
        }
      }
      const int byte = line * kLineBytes + lane_ % kLanesInLine * 16;
      flush(first_column * kBytes + byte, byte < columns * kBytes);
    }
  }

 private:
  static constexpr int kLanesInLine = kLineBytes / 16;
  static constexpr int kRowsInTurn = hw::kWarpSize / kLanesInLine;
  static constexpr int kTurns = kWarpRows / kRowsInTurn;

  DEVICE int row_in_turn(int turn) const { return turn * kRowsInTurn + lane_ / kLanesInLine; }

  // Each row permutes its 16-byte vectors, so that the 8 rows of one store fall in distinct banks.
  template <class T>
  DEVICE hw::InShared<T>* staged(int row, int byte) {
    return reinterpret_cast<hw::InShared<T>*>(&staging_.lines[row][byte ^ (row % 8 * 16)]);
  }

  DEVICE void flush(int byte_in_row, bool in_range) {
    hw::Bytes16 vectors[kTurns];
    hw::sync_warp();
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      vectors[turn] = *staged<hw::Bytes16>(row_in_turn(turn), lane_ % kLanesInLine * 16);
    }
    hw::sync_warp();
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (rows_[turn] == nullptr || !in_range) continue;
      hw::store(reinterpret_cast<hw::Bytes16*>(rows_[turn] + byte_in_row), vectors[turn]);
    }
  }

  Staging& staging_;
  int lane_;
  uint8_t* rows_[kTurns];
};

}  // namespace megamoe
