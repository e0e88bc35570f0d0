// What is remembered about a block's shared memory.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "interpret/ordering.h"

namespace megamoe::interpret {

enum class SharedAccess { kRead, kWrite, kIncrement };

// Races between threads, on what kernels declare as hw::InShared.
class SharedHistory {
 public:
  void note(uint32_t offset, size_t bytes, SharedAccess access);

 private:
  // Increments are atomic, so they race with reads and writes but not with each other.
  struct Cell : AccessHistory {
    LastAccesses increments;
  };
  static constexpr int kCellBytes = 2, kPageCells = 512;
  using Page = std::array<Cell, kPageCells>;

  Cell& cell_at(uint32_t offset);

  // Made on first use, since most of shared memory is stages.
  std::array<std::unique_ptr<Page>, hw::kMaxSharedBytes / kCellBytes / kPageCells> pages_;
};

// The 16-byte pieces that threads share with TMA or wgmma, through load_staged and store_staged.
class StagedHistory {
 public:
  static constexpr int kPieceBytes = 16;

  void note(uint32_t offset, bool writes);
  // A proxy fence follows one earlier access.
  void note_fence(uint32_t offset, Moment fence);

  // Fails unless `unit`, at the order of `issuer`, may touch these bytes.
  void check_fenced(const Observer& issuer, uint32_t offset, size_t bytes, const char* unit) const {
    if (!pieces_.empty()) check_pieces(issuer, offset, bytes, unit);
  }

 private:
  struct Piece : AccessHistory {
    int unfenced;  // Accesses that no proxy fence has followed yet.
    Moment fence;
  };

  void check_pieces(const Observer& issuer, uint32_t offset, size_t bytes, const char* unit) const;

  std::vector<Piece> pieces_;  // Empty until the first access.
};

}  // namespace megamoe::interpret
