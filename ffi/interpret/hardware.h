// The hardware layer for a host. ffi/sm90/cuda/instructions.h says what each function means.
// The others, which kernels do not call, are what the templates here come down to.
#pragma once

#include <math.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "interpret/host.h"

#define DEVICE inline

namespace megamoe::hw {

using std::bit_cast;

// Threads

int thread_idx();
int block_idx();
int block_count();
inline int lane_idx() { return thread_idx() % kWarpSize; }

uint64_t shuffle_bits(uint64_t bits, int lane);

template <class T>
T shuffle(T value, int lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = shuffle_bits(bits, lane);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

inline int warp_idx() { return shuffle(thread_idx() / kWarpSize, 0); }

inline bool all_lanes(bool condition) {
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    condition &= shuffle(condition, lane_idx() ^ distance);
  }
  return condition;
}

void sync_warp();
bool elect_one();
inline int from_here_on(int value) { return value; }
[[noreturn]] inline void trap() { throw std::runtime_error("traps on a value that has no case"); }
void sync_block();
void sync_threads(int barrier, int threads);
void sync_grid();
void sync_cluster();
void set_registers(int registers, bool grows);

template <int kRegisters>
void grow_registers() {
  set_registers(kRegisters, true);
}

template <int kRegisters>
void shrink_registers() {
  set_registers(kRegisters, false);
}

// Shared memory and mbarriers

uint32_t shared_address(const void* pointer);
void access_shared(const void* shared, size_t bytes, size_t alignment, bool writes);

template <class T>
class InShared {
 public:
  static_assert(sizeof(T) % 2 == 0, "races are found between pairs of bytes");
  InShared(const InShared&) = delete;

  operator const T&() const {
    access_shared(this, sizeof(T), alignof(T), /*writes=*/false);
    return value_;
  }
  T operator=(const T& value) {
    access_shared(this, sizeof(T), alignof(T), /*writes=*/true);
    return value_ = value;
  }
  T operator=(const InShared& other) { return *this = static_cast<const T&>(other); }

 private:
  T value_;
};

int increment_shared(InShared<int>* counter);

void init(Barrier& barrier, uint32_t count);
void fence_barrier_init();
void arrive_in(Barrier& barrier, int cluster_rank);
void arrive_expecting(Barrier& barrier, uint32_t bytes);
inline void arrive(Barrier& barrier) { arrive_expecting(barrier, 0); }
void wait(Barrier& barrier, uint32_t parity);

// Asynchronous copies

void tma_load(void* shared, const TensorMap& map, BoxOrigin origin, Barrier& barrier);
void tma_multicast(void* shared, const TensorMap& map, BoxOrigin origin, Barrier& barrier,
                   uint16_t mask);
inline void tma_prefetch(const TensorMap&, BoxOrigin) {}
void start_copy(void* shared, const void* global, size_t bytes);

template <int kBytes>
void copy_async(void* shared, const void* global) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  start_copy(shared, global, kBytes);
}

void arrive_after_copies(Barrier& barrier);
void copy_staged(Bytes16* shared, const void* global, bool exists);
void wait_for_copies();
void fence_proxy_global();

void access_staged(const Bytes16* shared, bool writes);
void fence_proxy_shared();

inline Bytes16 load_staged(const Bytes16* shared) {
  access_staged(shared, /*writes=*/false);
  return *shared;
}

inline void store_staged(Bytes16* shared, const Bytes16& value) {
  access_staged(shared, /*writes=*/true);
  *shared = value;
}

// Tensor cores

struct WgmmaShape {
  struct Operand {
    Dtype type;
    uint64_t descriptor;
    Major major = Major::kDepth;

    bool operator==(const Operand&) const = default;
  } a, b;
  int columns;
  bool accumulates;

  bool operator==(const WgmmaShape&) const = default;
};

void issue_wgmma(void* accumulators, const WgmmaShape& shape, const uint32_t* a_registers);
void wait_for_wgmmas(int pending_groups);
void wgmma_fence();
void wgmma_commit();

template <int kPending>
void wgmma_wait() {
  wait_for_wgmmas(kPending);
}

template <class T, int kValues>
void pin(T (&)[kValues]) {}

template <Dtype kA, Dtype kB, Major kMajorB = Major::kDepth, Major kMajorA = Major::kDepth,
          int kValues>
void wgmma(Accumulator<kA> (&d)[kValues], uint64_t a, uint64_t b, bool accumulate) {
  static_assert(kValues % 4 == 0 && kValues <= 128);
  static_assert((kMajorA == Major::kDepth && kMajorB == Major::kDepth) || bytes_of(kB) == 2);
  issue_wgmma(d, {{kA, a, kMajorA}, {kB, b, kMajorB}, 2 * kValues, accumulate}, nullptr);
}

template <Dtype kType, int kValues>
void wgmma_from_registers(float (&d)[kValues], const uint32_t (&a)[4], uint64_t b,
                          bool accumulate) {
  static_assert(kValues % 4 == 0 && kValues <= 128);
  issue_wgmma(d, {{kType}, {kType, b}, 2 * kValues, accumulate}, a);
}

void multiply_in_warp(Dtype type, float (&d)[4], const uint32_t (&a)[2], uint32_t b);

template <Dtype kType>
void warp_mma(float (&d)[4], const uint32_t (&a)[2], uint32_t b) {
  static_assert(is_16_bit(kType));
  multiply_in_warp(kType, d, a, b);
}

// Global memory

enum class GlobalUse { kRead, kConstantRead, kTmaRead, kWrite };
void access_global(const void* address, size_t bytes, size_t alignment, GlobalUse use);
void note_flag_load(const void* address, size_t bytes, Scope scope, bool acquires);
void note_flag_store(const void* address, size_t bytes, Scope scope, bool releases);
uint32_t add_to_flag(uint32_t* counter, uint32_t amount, Scope scope, bool acquires, bool releases);

template <class T>
T load_constant(const T* global) {
  access_global(global, sizeof(T), sizeof(T), GlobalUse::kConstantRead);
  return *global;
}

// A GPU would forgive an address out of bounds, but the hint would be of no use.
inline void prefetch(const void* global) { access_global(global, 1, 1, GlobalUse::kConstantRead); }

template <class T>
T load(const T* global) {
  access_global(global, sizeof(T), sizeof(T), GlobalUse::kRead);
  return *global;
}

template <class T>
void store(T* global, const T& value) {
  access_global(global, sizeof(T), sizeof(T), GlobalUse::kWrite);
  *global = value;
}

template <Scope kScope, class T>
T load_acquire(T* flag) {
  note_flag_load(flag, sizeof(T), kScope, true);
  return *flag;
}

template <Scope kScope, class T>
void store_release(T* flag, T value) {
  note_flag_store(flag, sizeof(T), kScope, true);
  *flag = value;
}

template <Scope kScope>
void add_release(uint32_t* counter, uint32_t amount) {
  add_to_flag(counter, amount, kScope, false, true);
}

template <Scope kScope>
uint32_t add_acquire_release(uint32_t* counter, uint32_t amount) {
  return add_to_flag(counter, amount, kScope, true, true);
}

inline uint32_t add_relaxed(uint32_t* counter, uint32_t amount) {
  return add_to_flag(counter, amount, Scope::kGpu, false, false);
}

void pause();
uint64_t now_ns();

// Arithmetic

inline int log2(int value) { return std::countr_zero(unsigned(value)); }
inline float max_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float min_nan(float a, float b) { return a < b || a != a ? a : b; }

inline float flush_subnormal(float value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0f, value) : value;
}
inline float fast_exp2(float value) { return flush_subnormal(std::exp2(value)); }
inline float fast_reciprocal(float value) { return flush_subnormal(1 / flush_subnormal(value)); }

// The value of every code of an 8-bit or 16-bit type.
const float* decoding_table(Dtype type);
// The nearest codes, ties to even, with the first in the low bits. e4m3 saturates.
uint32_t pack_pair(Dtype type, double first, double second);
// a * b + c in each half of the words. It rounds once.
uint32_t fused_multiply_add(Dtype type, uint32_t a, uint32_t b, uint32_t c);

inline uint16_t pack_e4m3(float a, float b) { return pack_pair(Dtype::kE4m3, a, b); }
inline uint32_t pack_bf16(float a, float b) { return pack_pair(Dtype::kBf16, a, b); }
inline uint32_t pack_f16(float a, float b) { return pack_pair(Dtype::kF16, a, b); }
inline float f16_to_float(uint16_t bits) { return decoding_table(Dtype::kF16)[bits]; }

inline Vector<float, 2> unpack_e4m3(uint16_t pair) {
  return {decoding_table(Dtype::kE4m3)[pair & 0xff], decoding_table(Dtype::kE4m3)[pair >> 8]};
}

template <Dtype kType>
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  static_assert(is_16_bit(kType));
  return fused_multiply_add(kType, a, b, c);
}
template <Dtype kType>
uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<kType>(a, b, 0x80008000);
}
template <Dtype kType>
uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<kType>(b, kType == Dtype::kF16 ? 0xbc00bc00 : 0xbf80bf80, a);
}

inline uint32_t mask_and_flip(uint32_t value, uint32_t mask, uint32_t flips) {
  return (value & mask) ^ flips;
}

// PTX's prmt, in which the top bit of a digit spreads the sign of its byte.
inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, choice >>= 4) {
    const int8_t byte = (uint64_t{high} << 32 | low) >> 8 * (choice & 7);
    result |= uint32_t{uint8_t(choice & 8 ? byte >> 7 : byte)} << 8 * i;
  }
  return result;
}

}  // namespace megamoe::hw
