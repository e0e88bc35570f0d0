// A parallel loop on borrowed threads.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "common/arithmetic.h"

namespace megamoe::cpu {

struct Threads {
  int count;  // How many may work at once, the caller included.
  std::function<void(std::function<void()>)> schedule;
};

// Calls `body(index, previous)` once with each index below `count`, and returns when all calls
// have. It then throws the first exception that one of them did. `previous` is the index that the
// same thread has just finished, or -1.
//
// The caller works too, and waits only for indices that another thread has begun. So the loop ends
// even if no scheduled task ever starts, as when every thread of the pool is itself a caller.
// A thread mostly gets consecutive indices, which makes `index + 1` worth prefetching.
void parallel_for(const Threads& threads, int count, const std::function<void(int, int)>& body);

// For work that only passes once over each of a row's `width` channels.
template <class Body>
void for_each_row(const Threads& threads, int64_t num_rows, int width, Body body) {
  constexpr int kChannelsPerTask = 1 << 14;  // Fewer are quicker than waking a thread.
  const int per_task = ceil_div(kChannelsPerTask, width);
  parallel_for(threads, ceil_div(num_rows, per_task), [&](int64_t task, int) {
    const int end = std::min(num_rows, (task + 1) * per_task);
    for (int row = task * per_task; row < end; ++row) body(row);
  });
}

// Calls `body(tile, next, is_new_batch)`. `next` is the one that its thread will probably take
// next, and a batch is new unless that thread's last tile had it too.
template <class Tile, class Body>
void for_each_tile(const Threads& threads, const std::vector<Tile>& tiles, Body body) {
  const int count = tiles.size();
  parallel_for(threads, count, [&](int index, int previous) {
    const bool is_new_batch = previous < 0 || tiles[previous].batch != tiles[index].batch;
    body(tiles[index], tiles[std::min(index + 1, count - 1)], is_new_batch);
  });
}

}  // namespace megamoe::cpu
