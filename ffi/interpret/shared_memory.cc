#include "interpret/shared_memory.h"

#include "interpret/machine.h"

namespace megamoe::interpret {
namespace {

[[noreturn]] void fail_shared_race(uint32_t offset, bool writes, const char* theirs,
                                   Moment moment) {
  fail_race(writes, concat("shared byte ", offset), theirs, moment);
}

void note_access(AccessHistory& history, const Observer& observer, uint32_t offset, bool writes) {
  if (const Moment* other = history.note(observer, writes)) {
    fail_shared_race(offset, writes, other == &history.write ? "write" : "read", *other);
  }
}

void note_staged_access(const void* shared, bool writes) {
  constexpr int kBytes = StagedHistory::kPieceBytes;
  Thread& thread = current();
  const uint32_t offset = thread.block().offset_of(shared, kBytes, kBytes);
  thread.block().staged.note(offset, writes);
  thread.unfenced.push_back(offset);
}

}  // namespace

SharedHistory::Cell& SharedHistory::cell_at(uint32_t offset) {
  std::unique_ptr<Page>& page = pages_[offset / kCellBytes / kPageCells];
  if (!page) page = std::make_unique<Page>();
  return (*page)[offset / kCellBytes % kPageCells];
}

void SharedHistory::note(uint32_t offset, size_t bytes, SharedAccess access) {
  const Observer& observer = current().observer;
  const bool writes = access != SharedAccess::kRead;
  if (!writes && cell_at(offset).reads.last == observer.now)
    machine().note_idle("reading shared memory");
  for (const uint32_t end = offset + bytes; offset < end; offset += kCellBytes) {
    Cell& cell = cell_at(offset);
    if (access == SharedAccess::kIncrement) {
      AccessHistory as_if_written = cell;
      note_access(as_if_written, observer, offset, true);
      cell.increments.note(observer.now);
    } else if (const Moment* increment = cell.increments.unordered(observer)) {
      fail_shared_race(offset, writes, "increment", *increment);
    } else {
      note_access(cell, observer, offset, writes);
    }
  }
}

void StagedHistory::note(uint32_t offset, bool writes) {
  pieces_.resize(hw::kMaxSharedBytes / kPieceBytes);
  Piece& piece = pieces_[offset / kPieceBytes];
  note_access(piece, current().observer, offset, writes);
  ++piece.unfenced;
}

void StagedHistory::note_fence(uint32_t offset, Moment fence) {
  Piece& piece = pieces_[offset / kPieceBytes];
  --piece.unfenced;
  piece.fence = fence;
}

void StagedHistory::check_pieces(const Observer& issuer, uint32_t offset, size_t bytes,
                                 const char* unit) const {
  for (const uint32_t end = offset + bytes; offset < end; offset += kPieceBytes) {
    const Piece& piece = pieces_[offset / kPieceBytes];
    if (piece.unfenced) {
      fail(unit, " touches shared byte ", offset, " with no proxy fence since a thread did");
    }
    if (!issuer.follows(piece.fence)) {
      fail("race: ", unit, " touches shared byte ", offset,
           " with nothing to order that after the proxy fence by ", describe(piece.fence));
    }
  }
}

void access_shared(const void* shared, size_t bytes, size_t alignment, SharedAccess access) {
  Block& block = current().block();
  block.history.note(block.offset_of(shared, bytes, alignment), bytes, access);
}

}  // namespace megamoe::interpret

namespace megamoe::hw {

using namespace interpret;

int increment_shared(InShared<int>* counter) {
  access_shared(counter, sizeof(int), alignof(int), SharedAccess::kIncrement);
  return (*reinterpret_cast<int*>(counter))++;
}

Bytes16 load_staged(const Bytes16* shared) {
  note_staged_access(shared, false);
  return *shared;
}

void store_staged(Bytes16* shared, const Bytes16& value) {
  note_staged_access(shared, true);
  *shared = value;
}

void fence_proxy_shared() {
  Thread& thread = current();
  for (uint32_t offset : thread.unfenced) {
    thread.block().staged.note_fence(offset, thread.observer.now);
  }
  thread.unfenced.clear();
}

}  // namespace megamoe::hw
