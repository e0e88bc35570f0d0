#include "sm90/cuda/host.h"

#include <cudaTypedefs.h>

#include <cstring>

#include "common/require.h"

namespace megamoe::hw {
namespace {

// Asked of the runtime, so that the module loads on a machine with no driver.
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &found),
        "looking into the driver");
  if (found != cudaDriverEntryPointSuccess)
    throw std::runtime_error(concat("the driver has no ", name));
  return reinterpret_cast<Function>(function);
}

// A deleter has no one to report to, and a device that has failed tells its next user.
Memory owned(void* address, int device, cudaError_t (*release)(void*)) {
  return Memory(address, [=](void* address) {
    try {
      DeviceScope scope(device);
      release(address);
    } catch (const std::runtime_error&) {
    }
  });
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(concat("CUDA failed while ", doing, ": ", cudaGetErrorString(status)));
}

int driver_version() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "reading the driver's version");
  return version;
}

int sm_count() {
  int device = 0, count = 0;
  check(cudaGetDevice(&device), "finding the current GPU");
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "counting SMs");
  return count;
}

void zero(Stream& stream, void* global, size_t bytes) {
  check(cudaMemsetAsync(global, 0, bytes, stream.handle), "zeroing counters");
}

TensorMap make_tensor_map(const TensorMapSpec& spec) {
  static const auto encode =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const cuuint64_t extents[] = {spec.row_bytes, spec.rows, spec.matrices};
  const cuuint64_t strides[] = {spec.row_bytes, spec.matrix_stride()};
  const cuuint32_t box[] = {spec.box_bytes, spec.box_rows, 1}, steps[] = {1, 1, 1};
  const auto swizzle = spec.swizzled() ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  // The driver needs it aligned to 64 bytes, which the place of a returned value may not be: GCC
  // aligns a caller's temporary only to 16. So it is made here, and a copy is returned.
  TensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<void*>(spec.data), extents, strides,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error(concat("the driver refused a tensor map of [", spec.matrices, ",",
                                    spec.rows, ",", spec.row_bytes, "] bytes: error ", status));
  }
  return TensorMap(map);
}

Memory allocate(int device, size_t bytes) {
  DeviceScope scope(device);
  void* address = nullptr;
  const cudaError_t status = cudaMalloc(&address, bytes);
  if (status == cudaErrorMemoryAllocation) {
    throw std::runtime_error(
        concat("GPU ", device, " has no room for a workspace of ", bytes,
               " bytes beside XLA's pool: lower XLA_PYTHON_CLIENT_MEM_FRACTION"));
  }
  check(status, "allocating a workspace");
  Memory memory = owned(address, device, cudaFree);
  check(cudaMemset(address, 0, bytes), "zeroing a workspace");
  // XLA's streams do not wait for the default stream, and nor do peers.
  check(cudaDeviceSynchronize(), "zeroing a workspace");
  return memory;
}

Memory allocate_status(int device) {
  DeviceScope scope(device);
  void* address = nullptr;
  check(cudaHostAlloc(&address, sizeof(uint32_t), cudaHostAllocMapped | cudaHostAllocPortable),
        "allocating a status word");
  *static_cast<uint32_t*>(address) = 0;
  return owned(address, device, cudaFreeHost);
}

void synchronize(int device) {
  DeviceScope scope(device);
  check(cudaDeviceSynchronize(), "waiting for a GPU");
}

void enable_peer_access(int device, int peer) {
  if (device == peer) return;
  int possible = 0;
  check(cudaDeviceCanAccessPeer(&possible, device, peer), "asking about peer access");
  require(possible, "GPU ", device, " has no peer access to GPU ", peer,
          ": leave workspace out to use XLA's collectives");
  DeviceScope scope(device);
  const cudaError_t status = cudaDeviceEnablePeerAccess(peer, 0);
  if (status != cudaErrorPeerAccessAlreadyEnabled) check(status, "enabling peer access");
}

std::string export_memory(void* address) {
  cudaPointerAttributes attributes;
  check(cudaPointerGetAttributes(&attributes, address), "finding a workspace's GPU");
  DeviceScope scope(attributes.device);
  cudaIpcMemHandle_t handle;
  check(cudaIpcGetMemHandle(&handle, address), "exporting a workspace");
  return {reinterpret_cast<const char*>(&handle), sizeof(handle)};
}

Memory import_memory(int device, const std::string& bytes) {
  cudaIpcMemHandle_t handle;
  require(bytes.size() == sizeof(handle), "an IPC handle has ", sizeof(handle), " bytes");
  std::memcpy(&handle, bytes.data(), sizeof(handle));
  DeviceScope scope(device);
  void* address = nullptr;
  check(cudaIpcOpenMemHandle(&address, handle, cudaIpcMemLazyEnablePeerAccess),
        "opening another process's workspace, which needs peer access between the GPUs");
  return owned(address, device, cudaIpcCloseMemHandle);
}

DeviceScope::DeviceScope(int device) {
  // This fails only before the driver is initialised, and then no context is current.
  driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent")(&previous_);
  restore_ = driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
  check(cudaSetDevice(device), "selecting a GPU");
}

DeviceScope::~DeviceScope() { restore_(previous_); }

}  // namespace megamoe::hw
