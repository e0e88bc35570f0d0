// The switch in a copy of the kernels that has faults planted in it. run_planted.py works it.
#pragma once

#include "hardware.h"

extern "C" {
[[gnu::used]] inline int planted_fault;           // The one that is on, from 1; or 0.
[[gnu::used]] inline bool planted_reached[4096];  // Those that a kernel has asked about.
}

inline bool planted(int fault) {
  planted_reached[fault] = true;
  return fault == planted_fault;
}

// The hardware layer's accesses to flags, each with a fault that takes away its order and one that
// narrows its scope.
namespace megamoe::weakened {

struct Faults {
  int order, scope;

  bool orders() const { return !planted(order); }
  hw::Scope narrow(hw::Scope sound) const {
    return scope && planted(scope) ? hw::Scope::kGpu : sound;
  }
};

template <hw::Scope kScope, class T>
T load_acquire(Faults faults, T* flag) {
  return interpret::read_flag(flag, faults.narrow(kScope), faults.orders());
}

template <hw::Scope kScope, class T>
void store_release(Faults faults, T* flag, T value) {
  interpret::write_flag(flag, value, faults.narrow(kScope), faults.orders());
}

template <hw::Scope kScope>
void add_release(Faults faults, uint32_t* counter, uint32_t amount) {
  interpret::add_to_flag(counter, amount, faults.narrow(kScope), false, faults.orders());
}

template <hw::Scope kScope>
uint32_t add_acquire_release(Faults faults, uint32_t* counter, uint32_t amount) {
  const bool orders = faults.orders();
  return interpret::add_to_flag(counter, amount, faults.narrow(kScope), orders, orders);
}

}  // namespace megamoe::weakened
