// What the cases and the mock driver see of the executor, which runs PTX on the host.
#pragma once

#include <cstdint>
#include <ostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace executor {

// A kernel, or a call of the driver, did what the PTX ISA or cuda.h forbids.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

inline void check(bool condition, const char* otherwise) {
  if (!condition) throw Fault(otherwise);
}

struct Settings {
  int num_sms = 4;
  int device = 0;     // The current one.
  uint64_t seed = 1;  // Of the order of warps, and the delays of copies.
};
inline Settings settings;

// library.cc

struct Kernel;
void add_ptx_file(const std::string& path);
const Kernel& load_kernel(const std::string& name);
std::vector<uint8_t> pack_params(const Kernel& kernel, void** arguments);
// For each kernel that was launched: "launched", its name, and the wgmmas that have never run.
void print_coverage(std::ostream& out);

// memory.cc

// Filled with 0xff, which is a NaN in every float type that has one.
void* allocate(size_t bytes);
bool is_allocated(const void* address, size_t bytes);
void free_all();

// scheduler.cc

struct Launch {
  const Kernel* kernel;
  int device;
  unsigned grid[3], block[3], cluster[3] = {1, 1, 1};
  size_t shared_bytes;
  bool cooperative = false;
  std::vector<uint8_t> params;
};

// Launches wait in a queue for each device, and `synchronize` runs all devices together.
void enqueue(Launch launch);
void synchronize();
// Drops whatever a fault has left unfinished.
void abandon_launches();

}  // namespace executor
