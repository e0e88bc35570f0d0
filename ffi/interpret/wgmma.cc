// wgmma and mma.sync. Each warp's share of a wgmma reads shared memory at a seeded moment between
// its issue and the wait that covers it. Its registers change only at that wait.
//
// Operands and results lie as CuTe's own types have it. Nothing of that comes from the kernels, so
// one misunderstanding cannot sit on both sides.
#include <cstring>
#include <cute/tensor.hpp>

#include "interpret/machine.h"

#ifdef __x86_64__
#define VECTORISED [[gnu::target_clones("avx512f", "avx2", "default")]]
#else
#define VECTORISED
#endif

namespace megamoe::hw {
namespace {

constexpr int kRows = 16, kMaxColumns = 256, kDepthBytes = 32;
constexpr int kFp8AccumulatorBits = 13;

namespace gmma = cute::SM90::GMMA;
using SwizzleAtom = gmma::Layout_K_SW128_Atom<uint8_t>;
using ResultLayout = gmma::CLayout_64x256;

auto fields_of(uint64_t descriptor) {
  const auto fields = cute::GmmaDescriptor(descriptor).bitfield;
  if (fields.layout_type_ != uint8_t(gmma::LayoutType::B128) || fields.base_offset_ != 0) {
    fail("a wgmma descriptor does not name the 128-byte swizzle that TMA wrote");
  }
  return fields;
}

// The shared-memory address of a byte of the operand that a wgmma descriptor names. Rows are
// contiguous along the depth.
uint32_t operand_address(uint64_t descriptor, int row, int byte) {
  const auto fields = fields_of(descriptor);
  constexpr int kAtomRows = cute::size<0>(SwizzleAtom{});
  const uint32_t atom = (fields.start_address_ + row / kAtomRows * fields.stride_byte_offset_) << 4;
  return swizzle_128(atom + SwizzleAtom{}.layout_b()(row % kAtomRows, byte));
}

// The same for a 16-bit operand that is contiguous along its rows or columns, not its depth. As
// make_gmma_desc<Major::MN> has it, atoms lie the leading offset apart along the rows, and the
// stride offset apart along the depth.
uint32_t transposed_operand_address(uint64_t descriptor, int row, int depth) {
  using Transposed = gmma::Layout_MN_SW128_Atom<uint16_t>;
  constexpr int kRows = cute::size<0>(Transposed{}), kDepth = cute::size<1>(Transposed{});
  const auto fields = fields_of(descriptor);
  const uint32_t atom = fields.start_address_ + row / kRows * fields.leading_byte_offset_ +
                        depth / kDepth * fields.stride_byte_offset_;
  const uint32_t element = Transposed{}.layout_b()(row % kRows, depth % kDepth);
  return Transposed{}.layout_a()(uint32_t((atom << 4) + element * sizeof(uint16_t)));
}

// The row and column, in a matrix of 64 rows, of register `value` of a warpgroup's `thread`.
template <class FragmentLayout>
std::pair<unsigned, unsigned> element_in(unsigned thread, unsigned value) {
  const unsigned idx = FragmentLayout{}(thread, value);
  return {idx % 64, idx / 64};
}

// Fills values[k * kStride + row] from rows [first_row, first_row + rows) of an operand.
template <int kStride>
void decode(float* values, const WgmmaShape::Operand& operand, int first_row, int rows,
            const Block& block, const Observer& issuer) {
  const float* table = decoding_table(operand.type);
  const int bytes = bytes_of(operand.type), in_piece = kPiece / bytes, depth = kDepthBytes / bytes;
  const bool transposed = operand.major == Major::kColumns;
  for (int row = 0; row < rows; row += transposed ? in_piece : 1) {
    for (int k = 0; k < depth; k += transposed ? 1 : in_piece) {
      const uint32_t address =
          transposed ? transposed_operand_address(operand.descriptor, first_row + row, k)
                     : operand_address(operand.descriptor, first_row + row, k * bytes);
      const uint8_t* piece = block.shared.get() + address;
      block.check_fenced(issuer, block.offset_of(piece, kPiece, kPiece), kPiece, "wgmma");
      float* value = values + k * kStride + row;
      for (int i = 0; i < kPiece; i += bytes, value += transposed ? 1 : kStride) {
        *value = table[bytes == 1 ? piece[i] : piece[i] | piece[i + 1] << 8];
      }
    }
  }
}

// The same for an A in registers, whose columns run along the depth.
void decode_registers(float* values, const Wgmma& op, int first_thread) {
  const float* table = decoding_table(op.shape.a.type);
  const int bits = bits_of(op.shape.a.type), in_word = 32 / bits;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int value = 0; value < 4 * in_word; ++value) {
      const auto [row, k] = bits == 16
                                ? element_in<gmma::ALayout_64x16>(first_thread + lane, value)
                                : element_in<gmma::ALayout_64x32>(first_thread + lane, value);
      const uint32_t word = op.a_as_issued[lane][value / in_word];
      values[k * kRows + row % kRows] = table[word >> value % in_word * bits & ((1 << bits) - 1)];
    }
  }
}

struct Operands {
  alignas(64) float a[kDepthBytes * kRows], b[kDepthBytes * kMaxColumns];
};

// Exact for int8, whose 32 products sum to less than 2^24.
VECTORISED void multiply(Operands& x, float* product, int columns, int depth) {
  using Lanes [[gnu::vector_size(32), gnu::may_alias]] = float;
  for (int row = 0; row < kRows; row += 8) {
    for (int column = 0; column < columns; column += 8) {
      Lanes sums[8] = {};
      for (int k = 0; k < depth; ++k) {
        const Lanes b = reinterpret_cast<Lanes&>(x.b[k * kMaxColumns + column]);
        for (int i = 0; i < 8; ++i) sums[i] += x.a[k * kRows + row + i] * b;
      }
      for (int i = 0; i < 8; ++i) {
        std::memcpy(product + (row + i) * columns + column, &sums[i], sizeof(Lanes));
      }
    }
  }
}

void accumulate(const Wgmma& op, int first_thread) {
  const WgmmaShape shape = op.shape;  // A copy, which the stores below cannot alias.
  if (!op.product) {
    for (void* values : op.accumulators) std::memset(values, kPoison, shape.columns / 2 * 4);
    return;
  }
  const uint32_t kept = is_fp8(shape.a.type) ? ~0u << (23 - kFp8AccumulatorBits) : ~0u;
  const auto place = [&](int thread, int value) {
    const auto [row, column] = element_in<ResultLayout>(thread, value);
    return row % kRows * shape.columns + column;
  };
  // The layout is linear, so every lane's values lie the same distances from its first.
  unsigned distances[kMaxColumns / 2];
  for (int value = 0; value < shape.columns / 2; ++value) distances[value] = place(0, value);
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const float* first = &op.product[place(first_thread + lane, 0)];
    for (int value = 0; value < shape.columns / 2; ++value) {
      const float product = first[distances[value]];
      if (shape.a.type == Dtype::kS8) {
        auto& sum = static_cast<int32_t*>(op.accumulators[lane])[value];
        sum = uint32_t(shape.accumulates ? sum : 0) + uint32_t(int32_t(product));
      } else {
        auto& sum = static_cast<float*>(op.accumulators[lane])[value];
        const float exact = shape.accumulates ? sum + product : product;
        sum = std::bit_cast<float>(std::bit_cast<uint32_t>(exact) & kept);
      }
    }
  }
}

int first_thread(const Warp& warp) { return warp.lanes[0]->idx % kWarpgroupSize; }

void compute_product(Wgmma& op, const Warp& warp) {
  thread_local const auto operands = std::make_unique<Operands>();
  Operands& x = *operands;
  const WgmmaShape& shape = op.shape;
  const int first_row = element_in<ResultLayout>(first_thread(warp), 0).first;
  if (op.a_registers[0]) {
    decode_registers(x.a, op, first_thread(warp));
  } else {
    decode<kRows>(x.a, shape.a, first_row, kRows, warp.block, op.issuer);
  }
  // Warps that hold only padding are common, and their result is NaN whatever B is.
  if (std::all_of(x.a, x.a + kRows, [](float value) { return std::isnan(value); })) return;
  decode<kMaxColumns>(x.b, shape.b, 0, shape.columns, warp.block, op.issuer);
  op.product = std::make_unique_for_overwrite<float[]>(kRows * shape.columns);
  multiply(x, op.product.get(), shape.columns, kDepthBytes / bytes_of(shape.a.type));
}

void require_registers_unchanged(const Wgmma& op) {
  for (int lane = 0; lane < kWarpSize && op.a_registers[lane]; ++lane) {
    if (!std::equal(op.a_registers[lane], op.a_registers[lane] + 4, op.a_as_issued[lane])) {
      fail("changed the registers of a wgmma in flight");
    }
  }
}

// A warp's wgmmas run in order.
void multiply_up_to(Warp& warp, int64_t number) {
  for (; warp.wgmmas_multiplied <= number; ++warp.wgmmas_multiplied) {
    compute_product(warp.wgmmas[warp.wgmmas_multiplied - warp.wgmmas_done], warp);
  }
}

}  // namespace

uint32_t swizzle_128(uint32_t address) { return SwizzleAtom{}.layout_a()(address); }

void issue_wgmma(void* accumulators, const WgmmaShape& shape, const uint32_t* a_registers) {
  Thread& thread = current();
  Warp& warp = thread.warp;
  if (!thread.wgmma_fenced) fail("issues a wgmma with no wgmma.fence since its last wait");
  const int64_t number = thread.wgmmas_issued++;
  if (size_t(number - warp.wgmmas_done) == warp.wgmmas.size()) {
    warp.wgmmas.push_back({shape, thread.observer});
  }
  Wgmma& op = warp.wgmmas[number - warp.wgmmas_done];
  if (op.shape != shape) fail("issues another wgmma than the other lanes of its warp");
  op.accumulators[thread.lane()] = accumulators;
  op.a_registers[thread.lane()] = a_registers;
  if (a_registers) std::copy_n(a_registers, 4, op.a_as_issued[thread.lane()]);
  op.group = thread.wgmma_groups;
  if (++op.lanes < kWarpSize) return;
  later([&warp, number] { multiply_up_to(warp, number); });
}

void wait_for_wgmmas(int pending_groups) {
  converge("wgmma.wait_group");
  Thread& thread = current();
  Warp& warp = thread.warp;
  auto& queue = warp.wgmmas;
  while (!queue.empty() && queue.front().group < thread.wgmma_groups - pending_groups) {
    require_registers_unchanged(queue.front());
    multiply_up_to(warp, warp.wgmmas_done);
    accumulate(queue.front(), first_thread(warp));
    queue.pop_front(), ++warp.wgmmas_done;
  }
  thread.wgmma_fenced = false;
}

void multiply_in_warp(Dtype type, float (&d)[4], const uint32_t (&a)[2], uint32_t b) {
  using Traits = cute::MMA_Traits<cute::SM80_16x8x8_F32BF16BF16F32_TN>;
  Thread& thread = current();
  // As in a shuffle, a fast lane may reach the next one before a slow one has read this one.
  auto& rows = thread.warp.mma_operands[thread.warp.converge.phase % 2];
  const float* table = decoding_table(type);
  for (int value = 0; value < 4; ++value) {
    const int idx = Traits::ALayout{}(thread.lane(), value);
    rows[idx % kRows][idx / kRows] = table[uint16_t(a[value / 2] >> value % 2 * 16)];
  }
  for (int value = 0; value < 2; ++value) {
    const int idx = Traits::BLayout{}(thread.lane(), value);
    rows[kRows + idx % 8][idx / 8] = table[uint16_t(b >> value * 16)];
  }
  converge("mma.sync");
  for (int value = 0; value < 4; ++value) {
    const int idx = Traits::CLayout{}(thread.lane(), value);
    double sum = d[value];
    for (int k = 0; k < 8; ++k) sum += double{rows[idx % kRows][k]} * rows[kRows + idx / kRows][k];
    d[value] = sum;
  }
}

void wgmma_fence() { current().wgmma_fenced = true; }
void wgmma_commit() { ++current().wgmma_groups; }

}  // namespace megamoe::hw
