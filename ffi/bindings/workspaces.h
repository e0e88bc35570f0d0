// The registry that turns a workspace's id and a device into that rank's table of peers.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <vector>

#include "bindings/call.h"
#include "gpu/peers.h"
#include "hardware.h"

namespace megamoe {

struct Workspace {
  struct Member {
    int device;
    PeerRank rank;
  };

  std::vector<hw::Memory> owned, imported;
  std::vector<Member> members;  // The ranks in this process.
};

// Holding it keeps the memory alive. Both are null for id 0, which is no workspace.
struct WorkspaceUse {
  std::shared_ptr<const Workspace> workspace;
  std::shared_ptr<const PeerRank> rank;

  int spare_sms() const { return rank ? rank->spare_sms : 0; }
};

// Null for id 0. Throws if the workspace is closed, or if an earlier call on it failed.
std::shared_ptr<const Workspace> usable_workspace(int64_t id);

// The `nth` rank on `device` of the call's workspace; only virtual ranks share a device.
WorkspaceUse use_workspace(Call& call, int device, int nth);

// Keeps another process's memory mapped until the workspace is disconnected.
uintptr_t keep_imported(int64_t id, hw::Memory memory);

// What jax_megamoe/runtime/peer_memory.py calls. `preload` loads the kernels on the current device.
void export_workspaces(nanobind::module_& module, void (*preload)());

}  // namespace megamoe
