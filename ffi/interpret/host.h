// The host side of the interpreter's hardware layer. A stream only records; Machine runs it.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "common/require.h"
#include "interpret/memory.h"
#include "sm90/hardware_types.h"

namespace megamoe::interpret {

// As a byte, NaN in every float format.
inline constexpr uint8_t kPoison = 0xff;

// See jax_megamoe/runtime/interpreter.py.
struct Settings {
  uint32_t seed = 0;
  int num_sms = 4;
  int slow_rank = -1;
};

struct Zeroing {
  void* global;
  size_t bytes;
};

struct Launch {
  int blocks, threads, cluster_size;
  size_t shared_bytes;
  bool is_cooperative;
  std::function<void(uint8_t* shared)> run;
};

using Command = std::variant<Zeroing, Launch>;

}  // namespace megamoe::interpret

namespace megamoe::hw {

using TensorMap = TensorMapSpec;

struct Stream {
  interpret::Settings settings;
  std::vector<interpret::Region> regions;  // All that this rank may touch, beside workspaces.
  std::vector<interpret::Command> commands;
};

TensorMap make_tensor_map(const TensorMapSpec& spec);

inline void zero(Stream& stream, void* global, size_t bytes) {
  stream.commands.push_back(interpret::Zeroing{global, bytes});
}

template <class Kernel>
int resident_blocks(const Stream& stream) {
  return std::max(stream.settings.num_sms / Kernel::kClusterSize, 1) * Kernel::kClusterSize;
}

template <class Kernel>
void preload() {}

template <class Kernel>
void launch(Stream& stream, int blocks, const typename Kernel::Params& params) {
  using Shared = typename Kernel::Shared;
  static_assert(sizeof(Shared) <= kMaxSharedBytes && Kernel::kThreads <= 1024);
  require(1 <= blocks && blocks <= resident_blocks<Kernel>(stream) &&
              blocks % Kernel::kClusterSize == 0,
          "a cooperative launch cannot have ", blocks, " blocks");
  const auto run = [params](uint8_t* shared) {
    Kernel::run(params, *reinterpret_cast<Shared*>(shared));
  };
  stream.commands.push_back(interpret::Launch{blocks, Kernel::kThreads, Kernel::kClusterSize,
                                              sizeof(Shared), Kernel::blocks_meet(params), run});
}

// Workspaces are host memory, which every virtual device of the process can reach.

using Memory = std::shared_ptr<void>;

Memory allocate(int device, size_t bytes);
inline Memory allocate_status(int device) { return allocate(device, sizeof(uint32_t)); }
inline void synchronize(int) {}  // A running call holds its workspace.
inline void enable_peer_access(int, int) {}

struct DeviceScope {
  explicit DeviceScope(int) {}
};

}  // namespace megamoe::hw
