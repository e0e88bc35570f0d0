#include "bindings/rendezvous.h"

#include <chrono>
#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "bindings/call.h"
#include "interpret/machine.h"

namespace megamoe {
namespace {

// The ranks that are each other's peers.
struct Group {
  std::weak_ptr<const Workspace> workspace;
  std::mutex running;
  interpret::History history;
};

// One call, while its ranks come in.
struct Gathering {
  std::shared_ptr<Group> group;
  std::vector<Arrival> arrivals;

  bool lacks(const Arrival& other) const {
    return std::none_of(arrivals.begin(), arrivals.end(), [&](const Arrival& ours) {
      return ours.use.rank->peers.rank == other.use.rank->peers.rank;
    });
  }
  bool complete() const { return int(arrivals.size()) == arrivals[0].use.rank->peers.size; }
};

// Never destroyed: a detached thread may still be waiting at exit.
struct State {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<const void*, std::shared_ptr<Group>> groups;  // By the address of rank 0's workspace.
  std::list<Gathering> gatherings;
}& state = *new State;

std::shared_ptr<Group> group_of(const WorkspaceUse& use) {
  if (!use.rank) return std::make_shared<Group>();
  std::lock_guard lock(state.mutex);
  std::erase_if(state.groups, [](auto& entry) { return entry.second->workspace.expired(); });
  const Peers& peers = use.rank->peers;
  auto& group = state.groups[peers.workspaces[0]];
  if (group) return group;
  group = std::make_shared<Group>();
  group->workspace = use.workspace;
  for (int rank = 0; rank < peers.size; ++rank) {
    group->history.workspaces.emplace_back(concat("the workspace of rank ", rank),
                                           peers.workspaces[rank], use.rank->bytes,
                                           interpret::Region::kWritable);
  }
  return group;
}

void wait_and_run(std::list<Gathering>::iterator gathering, std::chrono::nanoseconds timeout) {
  std::unique_lock lock(state.mutex);
  state.changed.wait_for(lock, timeout, [&] { return gathering->complete(); });
  std::vector<Arrival> arrivals = std::move(gathering->arrivals);
  state.gatherings.erase(gathering);
  lock.unlock();
  const xla::ffi::Error outcome = catching([&] { run_together(arrivals); });
  // Completing a promise runs the rest of that rank's program, which may wait for the other ranks
  // in a collective. So each gets a thread.
  for (Arrival& arrival : arrivals) {
    std::thread([outcome, done = arrival.done]() mutable {
      outcome.success() ? done.SetAvailable() : done.SetError(outcome);
    }).detach();
  }
}

}  // namespace

void run_together(std::vector<Arrival>& arrivals) {
  const std::shared_ptr<Group> group = group_of(arrivals[0].use);
  require(arrivals.size() <= kMaxRanks, "a call has at most ", kMaxRanks, " ranks");
  std::vector<hw::Stream*> streams(kMaxRanks);
  for (size_t nth = 0; nth < arrivals.size(); ++nth) {
    auto& [site, use, stream, done] = arrivals[nth];
    streams[use.rank ? use.rank->peers.rank : nth] = &stream;
    if (!use.rank) continue;
    stream.regions.emplace_back("the status word", use.rank->peers.status, 4,
                                interpret::Region::kOnHost);
  }
  std::lock_guard lock(group->running);
  interpret::Machine(group->history, arrivals[0].stream.settings).run(streams);
}

void run_when_all_arrive(Arrival arrival) {
  const std::shared_ptr<Group> group = group_of(arrival.use);
  const std::chrono::nanoseconds timeout(arrival.use.rank->peers.timeout_ns);
  std::lock_guard lock(state.mutex);
  // In a loop a rank comes to one site many times, so it joins the oldest call that lacks it.
  auto gathering = std::find_if(state.gatherings.begin(), state.gatherings.end(), [&](auto& other) {
    return other.group == group && other.arrivals[0].site_and_run == arrival.site_and_run &&
           other.lacks(arrival);
  });
  if (gathering == state.gatherings.end()) {
    // Others see it only once its thread has started, which may fail.
    std::list<Gathering> started;
    gathering = started.insert(started.end(), {group});
    std::thread(wait_and_run, gathering, timeout).detach();
    state.gatherings.splice(state.gatherings.end(), started);
  }
  gathering->arrivals.push_back(std::move(arrival));
  state.changed.notify_all();
}

}  // namespace megamoe
