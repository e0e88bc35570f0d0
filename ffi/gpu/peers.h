// What a kernel knows of the other ranks, and the header that starts every rank's workspace.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace megamoe {

inline constexpr int kMaxRanks = 72;

// Why a call failed, and which rank it blames. 0 is success.
struct Failure {
  enum Kind : uint32_t { kNeverArrived = 1, kOtherCall = 2, kOtherMesh = 3 };
  static constexpr uint32_t code(Kind kind, int rank) { return kind << 8 | rank; }
  static constexpr Kind kind(uint32_t code) { return static_cast<Kind>(code >> 8); }
  static constexpr int rank(uint32_t code) { return code & 0xff; }
};

// Every call has two meetings of all ranks. Between them, ranks may touch each other's workspace.
enum MeetingIdx { kOpening, kClosing };

// The counters of one meeting, in scratch. They start at zero.
struct Meeting {
  enum Verdict : uint32_t { kPending, kMet, kFailed };
  uint32_t blocks_arrived;
  uint32_t verdict;
};

struct alignas(256) PeerHeader {
  uint32_t rounds_done;  // Kept on the device, so that a captured launch can be replayed.
  uint32_t failure;      // Set by whichever rank gives up first, and never cleared.
  // Rank r writes [meeting][r] on arriving: its round in the high word, its call in the low word.
  uint64_t arrivals[2][kMaxRanks];
};

// All zero for a call with no workspace.
struct Peers {
  int rank, size;
  uint32_t signature;
  uint32_t* status;           // In host memory: where a Failure is left for the host to find.
  const int32_t* axis_index;  // The rank that the calling program takes this for, or null.
  uint64_t timeout_ns;
  uint8_t* workspaces[kMaxRanks];

  // The twin on rank `peer` of an address in this rank's workspace.
  template <class T>
  constexpr T* on(int peer, T* own) const {
    const uintptr_t distance = uintptr_t(workspaces[peer]) - uintptr_t(workspaces[rank]);
    return reinterpret_cast<T*>(uintptr_t(own) + distance);
  }

  constexpr PeerHeader* header(int peer) const {
    return static_cast<PeerHeader*>(static_cast<void*>(workspaces[peer]));
  }
};

// One rank of a workspace, as the host knows it.
struct PeerRank {
  Peers peers;
  int64_t bytes;
  int spare_sms;    // Left to other kernels while this one waits for its peers.
  int capacity[3];  // As passed to PeerWorkspace.for_moe or for_matmul.
};

// An FNV-1a hash of all that ranks must agree on in a call.
inline uint32_t call_signature(std::initializer_list<int> sizes) {
  uint32_t hash = 2166136261u;
  for (int size : sizes) hash = (hash ^ size) * 16777619u;
  return hash;
}

}  // namespace megamoe
