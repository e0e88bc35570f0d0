// Flags and counters in global memory: releases, acquires and their scopes.
#include "interpret/machine.h"

namespace megamoe::interpret {
namespace {

// An access at the GPU's scope is not even atomic for another GPU or the host, so it is wrong
// whether or not any data depends on it.
void check_scope(Flag& flag, const Region& region, const void* address, hw::Scope scope) {
  const int rank = current().rank().idx;
  flag.leaves_its_gpu |= region.on_host() || flag.last_rank.value_or(rank) != rank;
  flag.last_rank = rank;
  if (scope == hw::Scope::kGpu) flag.use_at_gpu_scope = current().observer.now;
  if (!flag.leaves_its_gpu || !flag.use_at_gpu_scope) return;
  fail("race: the flag at ", region.describe(address), " is shared beyond one GPU, but ",
       describe(*flag.use_at_gpu_scope), " uses it without the system scope");
}

// Lets other threads run, then returns the flag at `address`.
template <class T>
Flag& use_flag(T* address, hw::Scope scope) {
  machine().note_idle("using flags in global memory");
  machine().maybe_yield();
  Region& region = find_region(address, sizeof(T));
  if (!region.writable() || uintptr_t(address) % sizeof(T)) fail("uses a bad address as a flag");
  if (const AccessHistory* word = region.history(address)) {
    if (!current().observer.follows(word->write)) {
      fail_race(false, region.describe(address), "write", word->write);
    }
  }
  Flag& flag = region.flag(address);
  check_scope(flag, region, address, scope);
  return flag;
}

void changed(Flag& flag) {
  ++flag.version;
  machine().wake_pollers();
}

}  // namespace

template <class T>
T read_flag(T* address, hw::Scope scope, bool acquires) {
  Flag& flag = use_flag(address, scope);
  if (acquires) current().observer.seen.join(flag.released);
  current().polled.insert_or_assign(&flag, flag.version);
  return *address;
}

// A plain store ends the chain of earlier releases, where an addition carries it on.
template <class T>
void write_flag(T* address, T value, hw::Scope scope, bool releases) {
  Flag& flag = use_flag(address, scope);
  flag.released = releases ? current().observer.release() : Clock{};
  *address = value;
  changed(flag);
}

template uint32_t read_flag(uint32_t*, hw::Scope, bool);
template uint64_t read_flag(uint64_t*, hw::Scope, bool);
template void write_flag(uint32_t*, uint32_t, hw::Scope, bool);
template void write_flag(uint64_t*, uint64_t, hw::Scope, bool);

uint32_t add_to_flag(uint32_t* counter, uint32_t amount, hw::Scope scope, bool acquires,
                     bool releases) {
  Flag& flag = use_flag(counter, scope);
  Observer& observer = current().observer;
  if (acquires) observer.seen.join(flag.released);
  if (releases) flag.released.join(observer.release());
  changed(flag);
  return std::exchange(*counter, *counter + amount);
}

}  // namespace megamoe::interpret
