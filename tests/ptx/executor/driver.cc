// Stands in for libcudart and libcuda, so that the real launch code runs.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <map>

#include "executor.h"
#include "tensor_map.h"

namespace executor {
namespace {

constexpr size_t kDefaultSharedBytes = 48 << 10, kMaxSharedBytes = 227 << 10;

struct Function {
  std::string name;
  std::map<int, size_t> shared_bytes_by_device;
};

// By the address of their host stubs. They are registered before `main`.
std::map<const void*, Function>& functions() {
  static std::map<const void*, Function> all;
  return all;
}

// A context is its device's number.
CUresult get_context(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(intptr_t{settings.device});
  return CUDA_SUCCESS;
}

CUresult set_context(CUcontext context) {
  settings.device = reinterpret_cast<intptr_t>(context);
  return CUDA_SUCCESS;
}

Launch read_config(const cudaLaunchConfig_t& config, const void* stub) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  Launch launch = {.device = settings.device,
                   .grid = {grid.x, grid.y, grid.z},
                   .block = {block.x, block.y, block.z},
                   .shared_bytes = config.dynamicSmemBytes};
  const size_t reserved = functions().at(stub).shared_bytes_by_device[launch.device];
  check(launch.shared_bytes <= std::max(kDefaultSharedBytes, reserved),
        "a launch has more shared memory than its function's attribute");
  for (unsigned idx = 0; idx < config.numAttrs; ++idx) {
    const cudaLaunchAttribute& attribute = config.attrs[idx];
    if (attribute.id == cudaLaunchAttributeCooperative) {
      launch.cooperative = attribute.val.cooperative;
    } else if (attribute.id == cudaLaunchAttributeClusterDimension) {
      std::memcpy(launch.cluster, &attribute.val.clusterDim, sizeof(launch.cluster));
    }
  }
  for (int axis = 0; axis < 3; ++axis) {
    check(launch.grid[axis] && launch.grid[axis] % launch.cluster[axis] == 0,
          "a grid is not of whole clusters");
  }
  check(!launch.cooperative || int(grid.x * grid.y * grid.z) <= settings.num_sms,
        "a cooperative grid cannot be resident");
  return launch;
}

template <class T, class Value>
cudaError_t answer(T* place, Value value) {
  *place = value;
  return cudaSuccess;
}

cudaLaunchConfig_t pushed_config;

}  // namespace

extern "C" {

// What nvcc's host stubs call.

void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}
char __cudaInitModule(void**) { return 0; }

void __cudaRegisterFunction(void**, const char* stub, char* name, const char*, int, void*, void*,
                            void*, void*, int*) {
  functions()[stub] = {name};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void*) {
  pushed_config = {grid, block, shared_bytes};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void*) {
  *grid = pushed_config.gridDim;
  *block = pushed_config.blockDim;
  return answer(shared_bytes, pushed_config.dynamicSmemBytes);
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return answer(kernel, stub); }

cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared_bytes, stream);
}

// Launches

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub,
                                void** arguments) {
  Launch launch = read_config(*config, stub);
  launch.kernel = &load_kernel(functions().at(stub).name);
  launch.params = pack_params(*launch.kernel, arguments);
  enqueue(std::move(launch));
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  const cudaLaunchConfig_t config = {grid, block, shared_bytes};
  return cudaLaunchKernelExC(&config, stub, arguments);
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  check(size_t(value) <= kMaxSharedBytes, "a block has more than 227 KiB of shared memory");
  functions().at(stub).shared_bytes_by_device[settings.device] = value;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void* stub,
                                           const cudaLaunchConfig_t* config) {
  return answer(count, settings.num_sms / read_config(*config, stub).cluster[0]);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }

cudaError_t cudaDeviceSynchronize() {
  synchronize();
  return cudaSuccess;
}

// Devices

cudaError_t cudaGetDevice(int* device) { return answer(device, settings.device); }
cudaError_t cudaSetDevice(int device) { return answer(&settings.device, device); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaDeviceCanAccessPeer(int* possible, int, int) { return answer(possible, 1); }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "not modelled"; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  if (attribute != cudaDevAttrMultiProcessorCount) return cudaErrorNotSupported;
  return answer(value, settings.num_sms);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  const std::map<std::string, void*> known = {
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(encode_tiled)},
      {"cuCtxGetCurrent", reinterpret_cast<void*>(get_context)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(set_context)}};
  if (!known.contains(name)) return cudaErrorNotSupported;
  if (found) *found = cudaDriverEntryPointSuccess;
  return answer(function, known.at(name));
}

// Memory. All of it lasts until `free_all`.

cudaError_t cudaMalloc(void** address, size_t bytes) { return answer(address, allocate(bytes)); }
cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return cudaMalloc(address, bytes);
}
cudaError_t cudaFree(void*) { return cudaSuccess; }
cudaError_t cudaFreeHost(void*) { return cudaSuccess; }

cudaError_t cudaMemset(void* address, int value, size_t bytes) {
  check(is_allocated(address, bytes), "a memset outside every allocation");
  std::memset(address, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t) {
  return cudaMemset(address, value, bytes);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes*, const void*) {
  return cudaErrorNotSupported;
}
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t*, void*) { return cudaErrorNotSupported; }
cudaError_t cudaIpcOpenMemHandle(void**, cudaIpcMemHandle_t, unsigned) {
  return cudaErrorNotSupported;
}
cudaError_t cudaIpcCloseMemHandle(void*) { return cudaErrorNotSupported; }

}  // extern "C"
}  // namespace executor
