// A wgmma is computed at once. But until a wait covers it, its results cannot be read and the
// shared memory that it reads cannot be written.
#include <bit>
#include <utility>

#include "machine.h"

namespace executor {
namespace {

constexpr int kTileRows = 64, kMaxTileColumns = 256, kDepthBytes = 32, kPieceBytes = 16;

// A matrix in shared memory, in one of the PTX ISA's canonical layouts. A line is a row of A or a
// column of B.
struct SharedMatrix {
  uint32_t start, leading, stride, span;
  bool is_mn_major;
  int element_bytes;

  SharedMatrix(uint64_t descriptor, bool is_mn_major, Type type)
      : start((descriptor & 0x3fff) << 4),
        leading((descriptor >> 16 & 0x3fff) << 4),
        stride((descriptor >> 32 & 0x3fff) << 4),
        span(descriptor >> 62 ? 256 >> (descriptor >> 62) : 0),
        is_mn_major(is_mn_major),
        element_bytes(type.bits / 8) {
    check((descriptor & 0x3fffc000c000c000) == 0,
          "a wgmma descriptor has reserved bits or a base offset");
  }

  // Of the piece that starts with this element.
  uint32_t address(int line, int k) const { return swizzled(start + offset(line, k), span); }

  uint32_t offset(int line, int k) const {
    if (is_mn_major) {
      const uint32_t byte = line * element_bytes;
      if (span) return byte % span + byte / span * leading + k % 8 * span + k / 8 * stride;
      return byte / kPieceBytes * stride + k % 8 * kPieceBytes + k / 8 * leading;
    }
    const uint32_t byte = k * element_bytes;
    if (span) return line / 8 * stride + line % 8 * span + byte;
    return line / 8 * stride + line % 8 * kPieceBytes + byte / kPieceBytes * leading;
  }
};

double value_of(Type type, uint32_t code) {
  return type.is_float() ? to_float(type.kind, code) : double(int64_t(extend(code, type)));
}

// Fills `values` as [depth][lines].
void read_matrix(Block& block, const SharedMatrix& matrix, Type type, int lines, double* values,
                 Pieces& pieces) {
  const int bytes = matrix.element_bytes, in_piece = kPieceBytes / bytes;
  const int next = matrix.is_mn_major ? 1 : lines;
  for (int line = 0; line < lines; line += matrix.is_mn_major ? in_piece : 1) {
    for (int k = 0; k < 2 * in_piece; k += matrix.is_mn_major ? 1 : in_piece) {
      pieces.push_back(matrix.address(line, k));
      const uint8_t* piece = block.access_shared(pieces.back(), kPieceBytes, Access::kRead);
      for (int idx = 0; idx < in_piece; ++idx) {
        const uint32_t code = bytes == 1 ? piece[idx] : piece[2 * idx] | piece[2 * idx + 1] << 8;
        values[k * lines + line + idx * next] = value_of(type, code);
      }
    }
  }
}

// The same for an A in four registers of each thread.
void read_fragments(const Thread* warpgroup, const Operand& registers, Type type, double* values) {
  const int bytes = type.bits / 8;
  for (int thread = 0; thread < kWarpgroupSize; ++thread) {
    for (int reg = 0; reg < 4; ++reg) {
      const int row = thread / kWarpSize * 16 + thread % kWarpSize / 4 + reg % 2 * 8;
      const int first = (reg / 2 * kPieceBytes + thread % 4 * 4) / bytes;
      const uint32_t codes = warpgroup[thread].get(registers.items[reg]);
      for (int idx = 0; idx < 4 / bytes; ++idx) {
        values[(first + idx) * kTileRows + row] =
            value_of(type, low_bits(codes >> idx * type.bits, type.bits));
      }
    }
  }
}

uint64_t uniform_value(const Thread* warpgroup, const Operand& operand) {
  const uint64_t value = warpgroup->get(operand);
  for (int thread = 1; thread < kWarpgroupSize; ++thread) {
    check(warpgroup[thread].get(operand) == value, "a wgmma operand differs within the warpgroup");
  }
  return value;
}

// Sums in float64 and rounds once to float32, which is more than tensor cores do.
void add_products(Thread* warpgroup, const Instruction& instruction, const double* a,
                  const double* b) {
  const auto& operands = instruction.operands;
  const bool is_float = instruction.types[1].is_float();
  const bool accumulates = uniform_value(warpgroup, operands[3]);
  const double sign = is_float ? int(operands[4].constant) * int(operands[5].constant) : 1;
  const int columns = instruction.columns, depth = kDepthBytes * 8 / instruction.types[1].bits;
  for (int row = 0; row < kTileRows; ++row) {
    double sums[kMaxTileColumns] = {};
    for (int k = 0; k < depth; ++k) {
      const double factor = a[k * kTileRows + row];
      for (int column = 0; column < columns; ++column)
        sums[column] += factor * b[k * columns + column];
    }
    for (int column = 0; column < columns; ++column) {
      Thread& thread = warpgroup[row / 16 * kWarpSize + row % 8 * 4 + column % 8 / 2];
      const Operand& result = operands[0].items[column / 8 * 4 + row % 16 / 8 * 2 + column % 2];
      uint64_t& total = thread.registers[result.reg];
      const uint32_t before = accumulates ? total : 0;
      total =
          is_float
              ? std::bit_cast<uint32_t>(float(std::bit_cast<float>(before) + sign * sums[column]))
              : before + int32_t(sums[column]);
      total |= uint64_t(thread.groups_committed + 1) << 32;
    }
  }
}

}  // namespace

// The operands are d, a, b and whether to accumulate. Floats add the signs of a and b, and 16-bit
// ones whether each matrix in shared memory is MN-major.
void multiply(Thread* warpgroup, const Instruction& instruction) {
  const auto& operands = instruction.operands;
  const Type a_type = instruction.types[1], b_type = instruction.types[2];
  const bool a_in_registers = !operands[1].items.empty(), is_16_bit = a_type.bits == 16;
  const size_t num_operands = !a_type.is_float() ? 4 : is_16_bit ? 8 - a_in_registers : 6;
  check(operands.size() == num_operands && 2 * int(operands[0].items.size()) == instruction.columns,
        "a wgmma's operands");

  static double a[kDepthBytes * kTileRows], b[kDepthBytes * kMaxTileColumns];
  Block& block = *warpgroup->block;
  const auto pieces = std::make_shared<Pieces>();
  if (a_in_registers) {
    read_fragments(warpgroup, operands[1], a_type, a);
  } else {
    const SharedMatrix matrix(uniform_value(warpgroup, operands[1]),
                              is_16_bit && operands[6].constant, a_type);
    read_matrix(block, matrix, a_type, kTileRows, a, *pieces);
  }
  const SharedMatrix matrix(uniform_value(warpgroup, operands[2]),
                            is_16_bit && operands.back().constant, b_type);
  read_matrix(block, matrix, b_type, instruction.columns, b, *pieces);
  add_products(warpgroup, instruction, a, b);

  for (int thread = 0; thread < kWarpgroupSize; thread += kWarpSize) {
    Warp& warp = block.warps[warpgroup[thread].idx / kWarpSize];
    check(warp.has_fenced, "a warp's first wgmma has no wgmma.fence before it");
    warp.wgmma_groups.back().push_back(pieces);
  }
  for (uint32_t piece : *pieces) block.reads.add(piece, kPieceBytes, 1);
}

// One warp's wait frees what the whole warpgroup read. CUTLASS relies on that: one thread of it
// releases a stage.
void control_wgmma(Thread* lanes, const Instruction& instruction) {
  Block& block = *lanes->block;
  Warp& warp = block.warps[lanes->idx / kWarpSize];
  uint32_t committed = lanes->groups_committed, finished = lanes->groups_finished;
  if (instruction.op == Op::kWgmmaFence) {
    warp.has_fenced = true;
  } else if (instruction.op == Op::kWgmmaCommit) {
    warp.wgmma_groups.emplace_back();
    ++committed;
  } else {
    for (; committed - finished > instruction.operands[0].constant; ++finished) {
      for (const auto& pieces : warp.wgmma_groups.front()) {
        for (uint32_t piece : std::exchange(*pieces, {})) block.reads.add(piece, kPieceBytes, -1);
      }
      warp.wgmma_groups.pop_front();
    }
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    lanes[lane].groups_committed = committed;
    lanes[lane].groups_finished = finished;
  }
}

}  // namespace executor
