// Vectors as wide as the instruction set that the including file is compiled for.
//
// Each file in isa/ compiles the headers of this folder with its own flags. Everything here has
// internal linkage, so that the linker cannot swap one file's copy for another's.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

// Vectors stay in registers only if the helpers of an inner loop are inlined, and the loop is not.
#define MEGAMOE_INLINE_LAMBDA __attribute__((always_inline))
#define MEGAMOE_INLINE inline MEGAMOE_INLINE_LAMBDA
#define MEGAMOE_OUTLINE __attribute__((noinline))
// For loops over registers.
#define MEGAMOE_UNROLL _Pragma("GCC unroll 16")

namespace megamoe::cpu {
namespace {

constexpr int kVectorBytes = MEGAMOE_VECTOR_BYTES;
constexpr int kLanes = kVectorBytes / sizeof(float);

template <class T, int kCount = kVectorBytes / sizeof(T)>
using Vector [[gnu::vector_size(kCount * sizeof(T))]] = T;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Bits = Vector<uint32_t>;
using Words = Vector<uint16_t>;
using Bytes = Vector<uint8_t>;
using Halves = Vector<uint16_t, kLanes>;  // The 16-bit numbers that widen into one vector.

template <class V>
MEGAMOE_INLINE V load(const void* source) {
  V vector;
  std::memcpy(&vector, source, sizeof(V));
  return vector;
}

template <class V>
MEGAMOE_INLINE void store(void* target, V vector) {
  std::memcpy(target, &vector, sizeof(V));
}

MEGAMOE_INLINE void store_low_halves(uint16_t* target, Bits bits) {
  store(target, __builtin_convertvector(bits, Vector<uint16_t, kLanes>));
}

MEGAMOE_INLINE Floats to_floats(Floats x) { return x; }
MEGAMOE_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

MEGAMOE_INLINE Ints to_ints(Ints x) { return x; }

MEGAMOE_INLINE Floats splat(float value) { return value - Floats{}; }

// Both keep a NaN in `x`.
MEGAMOE_INLINE Floats at_most(Floats x, float most) { return x > most ? splat(most) : x; }
MEGAMOE_INLINE Floats at_least(Floats x, float least) { return x < least ? splat(least) : x; }
MEGAMOE_INLINE Floats clip(Floats x, float limit) { return at_least(at_most(x, limit), -limit); }

// Element i of the result is element `kSource(i)` of `a` followed by `b`, all read as T.
template <class T, auto kSource>
MEGAMOE_INLINE Bytes shuffle(Bytes a, Bytes b = Bytes{}) {
  using V = Vector<T>;
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
#ifdef __clang__
    return Bytes(__builtin_shufflevector(V(a), V(b), kSource(kIndex)...));
#else
    return Bytes(__builtin_shuffle(V(a), V(b), V{kSource(kIndex)...}));
#endif
  }(std::make_integer_sequence<int, kVectorBytes / sizeof(T)>());
}

template <class T, int kParity>
constexpr T every_other(int index) {
  return 2 * index + kParity;
}

// x86 shuffles are cheapest inside pieces of 16 bytes.
constexpr int kPieceBytes = 16;
constexpr int kPieces = kVectorBytes / kPieceBytes;

template <class T, int kHalf>
constexpr T zip_source(int index) {
  constexpr int kPerPiece = kPieceBytes / sizeof(T);
  const int piece = index / kPerPiece, place = index % kPerPiece;
  return (place % 2 * kPieces + piece) * kPerPiece + kHalf * kPerPiece / 2 + place / 2;
}

// Inside each piece, alternates the elements of the first or second halves of `a` and `b`.
template <class T, int kHalf>
MEGAMOE_INLINE Bytes zip(Bytes a, Bytes b) {
  return shuffle<T, zip_source<T, kHalf>>(a, b);
}

constexpr uint64_t halves_side_by_side(int index) { return index % 2 * kPieces + index / 2; }

// Alternates the elements of `a` and `b`, over their whole width.
template <class T>
MEGAMOE_INLINE void interleave(Bytes a, Bytes b, Bytes* result) {
  a = shuffle<uint64_t, halves_side_by_side>(a);
  b = shuffle<uint64_t, halves_side_by_side>(b);
  result[0] = zip<T, 0>(a, b), result[1] = zip<T, 1>(a, b);
}

template <int kParity>
constexpr uint64_t alternate_piece_source(int index) {
  return (index / 2 * 2 + kParity) * 2 + index % 2;
}

// Piece j of vector i becomes piece i of vector j.
MEGAMOE_INLINE void transpose_pieces(Bytes (&vectors)[kPieces]) {
  for (int round = 1; round < kPieces; round *= 2) {
    Bytes result[kPieces];
    for (int i = 0; i < kPieces / 2; ++i) {
      const Bytes a = vectors[2 * i], b = vectors[2 * i + 1];
      result[i] = shuffle<uint64_t, alternate_piece_source<0>>(a, b);
      result[i + kPieces / 2] = shuffle<uint64_t, alternate_piece_source<1>>(a, b);
    }
    for (int i = 0; i < kPieces; ++i) vectors[i] = result[i];
  }
}

}  // namespace
}  // namespace megamoe::cpu
