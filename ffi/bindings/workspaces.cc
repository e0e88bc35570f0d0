#include "bindings/workspaces.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "common/require.h"

namespace megamoe {
namespace {

namespace nb = nanobind;

std::mutex mutex;
// Never destroyed: at exit CUDA may be gone first.
auto& registry = *new std::map<int64_t, std::shared_ptr<Workspace>>;

// For use under the mutex.
Workspace& entry(int64_t id) {
  auto& workspace = registry[id];
  if (!workspace) workspace = std::make_shared<Workspace>();
  return *workspace;
}

uintptr_t keep(int64_t id, std::vector<hw::Memory> Workspace::* list, hw::Memory memory) {
  std::lock_guard lock(mutex);
  (entry(id).*list).push_back(memory);
  return reinterpret_cast<uintptr_t>(memory.get());
}

std::string describe_cause(Failure::Kind kind, const Peers& peers) {
  if (kind == Failure::kOtherMesh)
    return "is elsewhere in this mesh: the workspace was made for another mesh";
  if (kind == Failure::kOtherCall)
    return "made another call than a peer: all must make the same calls in one order";
  return concat("did not arrive within ", peers.timeout_ns * 1e-9,
                " s, or was kept off its GPU by an overlapping collective (see spare_sms)");
}

std::string describe_failure(const Workspace& workspace) {
  for (const Workspace::Member& member : workspace.members) {
    const Peers& peers = member.rank.peers;
    const uint32_t code = std::atomic_ref(*peers.status).load();
    if (code == 0) continue;
    return concat("rank ", Failure::rank(code), " ", describe_cause(Failure::kind(code), peers),
                  ". That call's result is NaN, and this workspace cannot be used again");
  }
  return "";
}

std::string workspace_failure(int64_t id) {
  std::lock_guard lock(mutex);
  return registry.contains(id) ? describe_failure(entry(id)) : "";
}

void register_rank(int64_t id, int device, int rank, const std::vector<uintptr_t>& peers,
                   int64_t bytes, const std::vector<int>& capacity, double timeout_s,
                   int spare_sms) {
  require(peers.size() <= kMaxRanks && size_t(rank) < peers.size() && capacity.size() <= 3,
          "cannot register rank ", rank, " of ", peers.size());
  PeerRank member = {
      .peers = {.rank = rank, .size = int(peers.size())}, .bytes = bytes, .spare_sms = spare_sms};
  member.peers.timeout_ns = timeout_s * 1e9;
  member.peers.status =
      reinterpret_cast<uint32_t*>(keep(id, &Workspace::owned, hw::allocate_status(device)));
  std::transform(peers.begin(), peers.end(), member.peers.workspaces,
                 [](uintptr_t address) { return reinterpret_cast<uint8_t*>(address); });
  std::copy(capacity.begin(), capacity.end(), member.capacity);
  std::lock_guard lock(mutex);
  entry(id).members.push_back({device, member});
}

// A rank may finish while a peer still reads its memory, so all are waited for before any is freed.
void disconnect_workspace(int64_t id) {
  std::unique_lock lock(mutex);
  const std::vector<hw::Memory> imported = std::exchange(entry(id).imported, {});
  const std::vector<Workspace::Member> members = entry(id).members;
  lock.unlock();
  for (const Workspace::Member& member : members) hw::synchronize(member.device);
}

// The memory goes after the mutex is released, since freeing waits for the device.
void free_workspace(int64_t id) {
  std::shared_ptr<Workspace> workspace;
  std::lock_guard lock(mutex);
  workspace.swap(registry[id]);
  registry.erase(id);
}

}  // namespace

std::shared_ptr<const Workspace> usable_workspace(int64_t id) {
  if (id == 0) return nullptr;
  std::lock_guard lock(mutex);
  const auto found = registry.find(id);
  require(found != registry.end(), "the workspace is closed, or was made for an AbstractMesh");
  const std::string failure = describe_failure(*found->second);
  if (!failure.empty()) throw std::runtime_error(failure);
  return found->second;
}

WorkspaceUse use_workspace(Call& call, int device, int nth) {
  const auto workspace = usable_workspace(call.attribute<int64_t>("workspace"));
  if (!workspace) return {};
  for (const Workspace::Member& member : workspace->members) {
    if (member.device != device || nth-- > 0) continue;
    auto rank = std::make_shared<PeerRank>(member.rank);
    rank->peers.axis_index = call.optional_operand<int32_t>("axis_index", Dtype::kS32, {});
    return {workspace, rank};
  }
  throw std::invalid_argument(
      concat("the workspace was made for another mesh, without device ", device));
}

uintptr_t keep_imported(int64_t id, hw::Memory memory) {
  return keep(id, &Workspace::imported, std::move(memory));
}

void export_workspaces(nb::module_& module, void (*preload)()) {
  const nb::call_guard<nb::gil_scoped_release> may_wait;
  const auto allocate = [preload](int64_t id, int device, size_t bytes) {
    hw::DeviceScope scope(device);
    preload();
    return keep(id, &Workspace::owned, hw::allocate(device, bytes));
  };
  module.def("allocate", allocate, may_wait);
  module.def("enable_peer_access", hw::enable_peer_access, may_wait);
  module.def("register_rank", register_rank, may_wait);
  module.def("workspace_failure", workspace_failure);
  module.def("disconnect_workspace", disconnect_workspace, may_wait);
  module.def("free_workspace", free_workspace, may_wait);
}

}  // namespace megamoe
