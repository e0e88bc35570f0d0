// Waiting on counters, barriers across the grid, and barriers across ranks.
#pragma once

#include "gpu/peers.h"
#include "hardware.h"

namespace megamoe {

// The first `threads` threads of every block, which wait for each other on a barrier of their own.
struct Team {
  int barrier, threads;

  DEVICE void sync() const { hw::sync_threads(barrier, threads); }
};

// Only for counters of this rank: its blocks are all resident, so the wait needs no deadline.
DEVICE uint32_t wait_for_count(uint32_t* counter, uint32_t count) {
  uint32_t seen;
  while ((seen = hw::load_acquire<hw::Scope::kGpu>(counter)) < count) hw::pause();
  return seen;
}

// Afterwards the team of every block sees what all of them wrote before. `arrived` starts at zero.
DEVICE void meet_blocks(Team team, uint32_t* arrived) {
  team.sync();
  if (hw::thread_idx() == 0) {
    hw::add_release<hw::Scope::kGpu>(arrived, 1);
    wait_for_count(arrived, hw::block_count());
  }
  team.sync();
}

// Tells every rank to stop waiting.
DEVICE void give_up(const Peers& peers, uint32_t failure) {
#pragma unroll 1
  for (int peer = 0; peer < peers.size; ++peer) {
    hw::store_release<hw::Scope::kSystem>(&peers.header(peer)->failure, failure);
  }
}

DEVICE uint32_t failure_so_far(const Peers& peers) {
  return hw::load_acquire<hw::Scope::kSystem>(&peers.header(peers.rank)->failure);
}

// Polls `done` until it holds, some rank has given up, or `peer` has kept us waiting too long.
template <class Done>
DEVICE bool wait_for_peer(const Peers& peers, int peer, Done&& done) {
  const uint64_t start = hw::now_ns();
  while (!done()) {
    if (failure_so_far(peers)) return false;
    if (hw::now_ns() > start + peers.timeout_ns) {
      give_up(peers, Failure::code(Failure::kNeverArrived, peer));
      return false;
    }
    hw::pause();
  }
  return true;
}

// One warp speaks for its rank: it tells every peer that we are here, and waits to hear the same.
DEVICE void exchange_arrivals(const Peers& peers, MeetingIdx idx, Meeting* meeting) {
  PeerHeader* own = peers.header(peers.rank);
  const uint32_t round = hw::load(&own->rounds_done) + 1;
  const uint64_t arrival = uint64_t{round} << 32 | peers.signature;
  // A mesh that orders the same devices differently is one mistake that only the device can see.
  if (peers.axis_index && hw::load_constant(peers.axis_index) != peers.rank) {
    give_up(peers, Failure::code(Failure::kOtherMesh, peers.rank));
  }
#pragma unroll 1
  for (int peer = hw::lane_idx(); peer < peers.size; peer += hw::kWarpSize) {
    hw::store_release<hw::Scope::kSystem>(&peers.header(peer)->arrivals[idx][peers.rank], arrival);
  }
#pragma unroll 1
  for (int peer = hw::lane_idx(); peer < peers.size; peer += hw::kWarpSize) {
    uint64_t theirs = 0;
    const bool came = wait_for_peer(peers, peer, [&] {
      theirs = hw::load_acquire<hw::Scope::kSystem>(&own->arrivals[idx][peer]);
      return theirs >> 32 == round;
    });
    if (came && theirs != arrival) give_up(peers, Failure::code(Failure::kOtherCall, peer));
  }
  hw::sync_warp();
  if (hw::lane_idx() != 0) return;
  const uint32_t failure = failure_so_far(peers);
  if (failure) hw::store_release<hw::Scope::kSystem>(peers.status, failure);
  if (idx == kClosing) hw::store(&own->rounds_done, round);
  hw::store_release<hw::Scope::kGpu, uint32_t>(&meeting->verdict,
                                               failure ? Meeting::kFailed : Meeting::kMet);
}

// meet_blocks across all ranks. If it returns false, it does so in every block of this rank, which
// must then fill its output with NaN and leave.
DEVICE bool meet_ranks(Team team, const Peers& peers, MeetingIdx idx, Meeting* meeting) {
  team.sync();
  if (hw::thread_idx() < hw::kWarpSize) {
    uint32_t earlier = 0;
    if (hw::lane_idx() == 0) {
      earlier = hw::add_acquire_release<hw::Scope::kSystem>(&meeting->blocks_arrived, 1);
    }
    // Passes lane 0's acquire on to the lanes that signal.
    hw::sync_warp();
    if (int(hw::shuffle(earlier, 0)) == hw::block_count() - 1) {
      exchange_arrivals(peers, idx, meeting);
    }
    wait_for_count(&meeting->verdict, Meeting::kMet);
  }
  team.sync();
  return hw::load_acquire<hw::Scope::kGpu>(&meeting->verdict) == Meeting::kMet;
}

}  // namespace megamoe
