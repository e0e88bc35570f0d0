// Every intrinsic and every line of PTX that the kernels use.
#pragma once

#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cuda/ptx>
#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "sm90/cuda/host.h"

#define DEVICE __device__ __forceinline__

namespace megamoe::hw {

namespace ptx = cuda::ptx;

template <class To, class From>
DEVICE To bit_cast(const From& value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

// Threads

DEVICE int thread_idx() { return threadIdx.x; }
DEVICE int lane_idx() { return threadIdx.x % kWarpSize; }
DEVICE int block_idx() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }

template <class T>
DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}

// The shuffle tells the compiler that the whole warp holds one value.
DEVICE int warp_idx() { return shuffle(thread_idx() / kWarpSize, 0); }

// True in one lane of the warp, all of whose lanes must call it. Unlike a test of the lane, it lets
// the compiler issue TMA without a loop over the lanes.
DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Stops the compiler from computing what depends on `value` ahead of a loop, and then holding it
// in registers that the loop needs.
DEVICE int from_here_on(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Ends the launch with an error. It is for values that the host should have refused. Where lanes
// may have diverged, it stops ptxas from proving that they meet again, and so costs the loops
// around it their uniform registers.
[[noreturn]] DEVICE void trap() {
  __trap();
  __builtin_unreachable();
}

DEVICE bool all_lanes(bool condition) { return __all_sync(~0u, condition); }

// Orders memory between the lanes, which a shuffle, a vote and an election do not.
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_block() { __syncthreads(); }

// Barrier 0 belongs to sync_block.
DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// For all threads of a cooperative launch. The driver keeps its counter, so it needs no memset.
DEVICE void sync_grid() { cooperative_groups::this_grid().sync(); }

DEVICE void sync_cluster() {
  __syncwarp();
  ptx::barrier_cluster_arrive();
  ptx::barrier_cluster_wait();
}

template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Shared memory and mbarriers

DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The type of whatever threads read and write in shared memory. It lets the interpreter see races.
// There a reference to the T counts as one read, where it is bound.
template <class T>
using InShared = T;

DEVICE int increment_shared(InShared<int>* counter) { return atomicAdd(counter, 1); }

DEVICE void init(Barrier& barrier, uint32_t count) { ptx::mbarrier_init(&barrier.state, count); }

// Makes initialised barriers visible to TMA and to the cluster, ahead of a sync.
DEVICE void fence_barrier_init() {
  ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  ptx::fence_proxy_async(ptx::space_shared);
}

DEVICE void arrive(Barrier& barrier) { ptx::mbarrier_arrive(&barrier.state); }

// Arrives on the same barrier of block `cluster_rank` of this cluster.
DEVICE void arrive_in(Barrier& barrier, int cluster_rank) {
  asm volatile(
      "{ .reg .b32 remote;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(&barrier)),
      "r"(cluster_rank)
      : "memory");
}

DEVICE void arrive_expecting(Barrier& barrier, uint32_t bytes) {
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared,
                                 &barrier.state, bytes);
}

// Waits until the phase with this parity is complete.
DEVICE void wait(Barrier& barrier, uint32_t parity) {
  while (!ptx::mbarrier_try_wait_parity(&barrier.state, parity)) {
  }
}

// Asynchronous copies

DEVICE void tma_load(void* shared, const TensorMap& map, BoxOrigin origin, Barrier& barrier) {
  const int32_t coordinates[] = {origin.byte, origin.row, origin.matrix};
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, shared, &map, coordinates,
                            &barrier.state);
}

// Loads to the same place in each block of the cluster that has a bit in `mask`, and signals each.
DEVICE void tma_multicast(void* shared, const TensorMap& map, BoxOrigin origin, Barrier& barrier,
                          uint16_t mask) {
  const int32_t coordinates[] = {origin.byte, origin.row, origin.matrix};
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, shared, &map, coordinates,
                            &barrier.state, mask);
}

// A hint to bring a box into L2.
DEVICE void tma_prefetch(const TensorMap& map, BoxOrigin origin) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(origin.byte), "r"(origin.row), "r"(origin.matrix));
}

// The same for the line that holds a byte.
DEVICE void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

// A small copy from global memory. Unlike TMA it is ordered like an ordinary access, so it needs
// no proxy fence on either side.
template <int kBytes>
DEVICE void copy_async(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global)), "n"(kBytes)
               : "memory");
}

// Arrives once all of this thread's earlier copy_async calls have landed.
DEVICE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

// Copies 16 bytes past L1, for wgmma to read. If they do not exist it reads nothing, and writes
// zeros. The thread must call wait_for_copies and then fence_proxy_shared before it signals them.
DEVICE void copy_staged(Bytes16* shared, const void* global, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global)), "r"(exists ? 16 : 0)
               : "memory");
}

// A thread that has used any of these three must call it before it exits.
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Lets TMA see the ordinary stores to global memory that this thread has acquired.
DEVICE void fence_proxy_global() { ptx::fence_proxy_async(ptx::space_global); }

// Ordinary accesses to shared memory that TMA or wgmma also touches. The thread must call
// fence_proxy_shared before it signals that they may.
DEVICE Bytes16 load_staged(const Bytes16* shared) {
  return bit_cast<Bytes16>(*reinterpret_cast<const uint4*>(shared));
}
DEVICE void store_staged(Bytes16* shared, const Bytes16& value) {
  *reinterpret_cast<uint4*>(shared) = bit_cast<uint4>(value);
}
DEVICE void fence_proxy_shared() { ptx::fence_proxy_async(ptx::space_shared); }

// Tensor cores

template <Dtype kType>
using CuteType =
    cute::tuple_element_t<static_cast<int>(kType),
                          cute::tuple<bool, uint8_t, int8_t, int32_t, cute::float_e4m3_t,
                                      cute::float_e5m2_t, cute::half_t, cute::bfloat16_t>>;

template <Major kMajor>
inline constexpr auto kCuteMajor =
    kMajor == Major::kDepth ? cute::SM90::GMMA::Major::K : cute::SM90::GMMA::Major::MN;

DEVICE void wgmma_fence() { cute::warpgroup_arrive(); }
DEVICE void wgmma_commit() { cute::warpgroup_commit_batch(); }

template <int kPending>
DEVICE void wgmma_wait() {
  cute::warpgroup_wait<kPending>();
}

// Stops the compiler from moving uses of a wgmma's registers across a fence or a wait.
template <class T, int kValues>
DEVICE void pin(T (&values)[kValues]) {
  using Register = std::conditional_t<std::is_same_v<T, float>, float, uint32_t>;
#pragma unroll
  for (T& value : values) cute::warpgroup_fence_operand(reinterpret_cast<Register&>(value));
}

// d = a * b^T (+ d), for 64 rows of a and 2 * kValues rows of b, each 32 bytes deep.
template <Dtype kA, Dtype kB, Major kMajorB = Major::kDepth, Major kMajorA = Major::kDepth,
          int kValues>
DEVICE void wgmma(Accumulator<kA> (&d)[kValues], uint64_t a, uint64_t b, bool accumulate) {
  namespace gmma = cute::SM90::GMMA;
  using Tile = cute::Shape<cute::_64, cute::Int<2 * kValues>, cute::Int<32 / bytes_of(kA)>>;
  using Op = decltype(gmma::ss_op_selector<CuteType<kA>, CuteType<kB>, Accumulator<kA>, Tile,
                                           kCuteMajor<kMajorA>, kCuteMajor<kMajorB>>());
  using Register = std::remove_extent_t<typename Op::CRegisters>;
  [&]<int... kIdx>(std::integer_sequence<int, kIdx...>) {
    Op::fma(a, b, reinterpret_cast<Register&>(d[kIdx])...,
            accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }(std::make_integer_sequence<int, kValues>{});
}

// The same with a in registers, which must not change until a wait covers this wgmma. A thread
// holds 4 bytes of each half of the depth, for each of its two rows: a[2 * half + row].
template <Dtype kType, int kValues>
DEVICE void wgmma_from_registers(float (&d)[kValues], const uint32_t (&a)[4], uint64_t b,
                                 bool accumulate) {
  namespace gmma = cute::SM90::GMMA;
  using Tile = cute::Shape<cute::_64, cute::Int<2 * kValues>, cute::Int<32 / bytes_of(kType)>>;
  using Op = decltype(gmma::rs_op_selector<CuteType<kType>, CuteType<kType>, float, Tile>());
  [&]<int... kIdx>(std::integer_sequence<int, kIdx...>) {
    Op::fma(a[0], a[1], a[2], a[3], b, d[kIdx]...,
            accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }(std::make_integer_sequence<int, kValues>{});
}

// d += a * b^T in one warp, for 16 rows of a and 8 of b, each 8 values of 16 bits deep. Four lanes
// hold a row, a pair each, and a[1] is 8 rows after a[0]. d lies as 8 columns of a wgmma's result.
template <Dtype kType>
DEVICE void warp_mma(float (&d)[4], const uint32_t (&a)[2], uint32_t b) {
  static_assert(is_16_bit(kType));
  using Op = std::conditional_t<kType == Dtype::kF16, cute::SM80_16x8x8_F32F16F16F32_TN,
                                cute::SM80_16x8x8_F32BF16BF16F32_TN>;
  Op::fma(d[0], d[1], d[2], d[3], a[0], a[1], b, d[0], d[1], d[2], d[3]);
}

// Global memory

// The types that CUDA's cache-hinted accesses take, by size.
template <class T>
using Raw = std::conditional_t<
    sizeof(T) == 16, uint4,
    std::conditional_t<
        sizeof(T) == 8, uint2,
        std::conditional_t<sizeof(T) == 4, uint32_t,
                           std::conditional_t<sizeof(T) == 2, uint16_t, unsigned char>>>>;

// Reads what nothing writes during the launch.
template <class T>
DEVICE T load_constant(const T* global) {
  return bit_cast<T>(__ldg(reinterpret_cast<const Raw<T>*>(global)));
}

template <class T>
DEVICE T load(const T* global) {
  __builtin_assume(__isGlobal(global));
  // Copied first: a bit_cast straight from global memory would read it byte by byte.
  const Raw<T> raw = *reinterpret_cast<const Raw<T>*>(global);
  return bit_cast<T>(raw);
}

template <class T>
DEVICE void store(T* global, const T& value) {
  __builtin_assume(__isGlobal(global));
  *reinterpret_cast<Raw<T>*>(global) = bit_cast<Raw<T>>(value);
}

// `prefix` and `suffix` are the PTX on either side of the scope.
#define MEGAMOE_SCOPED(prefix, suffix, ...)                    \
  if constexpr (kScope == Scope::kGpu) {                       \
    asm volatile(prefix ".gpu" suffix __VA_ARGS__ : "memory"); \
  } else {                                                     \
    static_assert(kScope == Scope::kSystem);                   \
    asm volatile(prefix ".sys" suffix __VA_ARGS__ : "memory"); \
  }

DEVICE size_t global_address(const void* pointer) { return __cvta_generic_to_global(pointer); }

template <Scope kScope, class T>
DEVICE T load_acquire(T* flag) {
  T value;
  if constexpr (sizeof(T) == 4) {
    MEGAMOE_SCOPED("ld.acquire", ".global.u32 %0, [%1];", : "=r"(value) : "l"(global_address(flag)))
  } else {
    MEGAMOE_SCOPED("ld.acquire", ".global.u64 %0, [%1];", : "=l"(value) : "l"(global_address(flag)))
  }
  return value;
}

template <Scope kScope, class T>
DEVICE void store_release(T* flag, T value) {
  if constexpr (sizeof(T) == 4) {
    MEGAMOE_SCOPED("st.release", ".global.u32 [%0], %1;", : : "l"(global_address(flag)), "r"(value))
  } else {
    MEGAMOE_SCOPED("st.release", ".global.u64 [%0], %1;", : : "l"(global_address(flag)), "l"(value))
  }
}

template <Scope kScope>
DEVICE void add_release(uint32_t* counter, uint32_t amount) {
  MEGAMOE_SCOPED("red.release", ".global.add.u32 [%0], %1;", : : "l"(global_address(counter)),
                 "r"(amount))
}

template <Scope kScope>
DEVICE uint32_t add_acquire_release(uint32_t* counter, uint32_t amount) {
  uint32_t before;
  MEGAMOE_SCOPED("atom.acq_rel",
                 ".global.add.u32 %0, [%1], %2;", : "=r"(before) : "l"(global_address(counter)),
                 "r"(amount))
  return before;
}

#undef MEGAMOE_SCOPED

// Orders nothing.
DEVICE uint32_t add_relaxed(uint32_t* counter, uint32_t amount) {
  return atomicAdd(counter, amount);
}

// Belongs in every loop that polls global memory.
DEVICE void pause() { __nanosleep(32); }

DEVICE uint64_t now_ns() { return ptx::get_sreg_globaltimer(); }

// Arithmetic

// Of a power of two.
DEVICE int log2(int value) { return __ffs(value) - 1; }

// fmaxf and fminf would drop a NaN.
DEVICE float max_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

DEVICE float min_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

DEVICE float fast_exp2(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

DEVICE float fast_reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// Two neighbouring values, the first in the low bits. All round to nearest even; e4m3 saturates.
DEVICE uint16_t pack_e4m3(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
}
DEVICE uint32_t pack_bf16(float first, float second) {
  return bit_cast<uint32_t>(__floats2bfloat162_rn(first, second));
}
DEVICE uint32_t pack_f16(float first, float second) {
  return bit_cast<uint32_t>(__floats2half2_rn(first, second));
}
DEVICE float f16_to_float(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

DEVICE Vector<float, 2> unpack_e4m3(uint16_t pair) {
  const float2 both = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
  return {both.x, both.y};
}

// Arithmetic on each of two f16 or bf16 values, subnormal ones included.
template <Dtype kType>
DEVICE auto as_pair(uint32_t bits) {
  static_assert(is_16_bit(kType));
  return bit_cast<std::conditional_t<kType == Dtype::kF16, __half2, __nv_bfloat162>>(bits);
}
template <Dtype kType>
DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hsub2_rn(as_pair<kType>(a), as_pair<kType>(b)));
}
template <Dtype kType>
DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hmul2_rn(as_pair<kType>(a), as_pair<kType>(b)));
}
template <Dtype kType>
DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  return bit_cast<uint32_t>(__hfma2(as_pair<kType>(a), as_pair<kType>(b), as_pair<kType>(c)));
}

// (value & mask) ^ flips. With two constants, the compiler would make that two instructions.
DEVICE uint32_t mask_and_flip(uint32_t value, uint32_t mask, uint32_t flips) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, (0xf0 & 0xcc) ^ 0xaa;"
      : "=r"(result)
      : "r"(value), "r"(mask), "r"(flips));
  return result;
}

// Each of the four low hex digits of `choice` names a byte: 0 to 3 of `low`, 4 to 7 of `high`.
DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(choice));
  return result;
}

}  // namespace megamoe::hw
