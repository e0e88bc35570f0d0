// Instructions that touch only one thread's registers. Sources are a, b, c and d, as in the PTX
// ISA.
#include <algorithm>
#include <bit>
#include <cmath>

#include "machine.h"

namespace executor {
namespace {

void move(Thread& thread, const Instruction& instruction) {
  const Operand &to = instruction.operands[0], &from = instruction.operands[1];
  const int bits = instruction.types[0].bits;
  if (!to.items.empty()) {
    const uint64_t value = thread.get(from), part = bits / to.items.size();
    for (size_t idx = 0; idx < to.items.size(); ++idx) {
      thread.set(to.items[idx], low_bits(value >> idx * part, part));
    }
  } else if (!from.items.empty()) {
    uint64_t value = 0, part = bits / from.items.size();
    for (size_t idx = 0; idx < from.items.size(); ++idx) {
      value |= low_bits(thread.get(from.items[idx]), part) << idx * part;
    }
    thread.set(to, value);
  } else if (from.bits == 32 && to.bits == 32) {
    // With the mark of a wgmma that may be in flight: ptxas makes no instruction of such a move.
    thread.registers[to.reg] = thread.registers[from.reg] + from.constant;
  } else {
    thread.set(to, thread.get(from));
  }
}

uint64_t convert(const Instruction& instruction, uint64_t a, uint64_t b) {
  const Type to = instruction.types[0], from = instruction.types[1];
  if (!to.is_float()) {
    check(!from.is_float(), "not modelled");
    return extend(extend(a, from), to);
  }
  if (!from.is_float()) {
    a = extend(a, from);
    return from_double(to.kind, from.is_signed ? double(int64_t(a)) : double(a));
  }
  const auto one = [&](uint64_t bits) {
    const float value = to_float(from.kind, low_bits(bits, from.bits / from.lanes));
    return from_double(to.kind, value, instruction.has(kSaturates));
  };
  if (to.lanes == 1) return one(a);
  if (from.lanes == 2) return one(a >> from.bits / 2) << to.bits / 2 | one(a);
  return one(a) << to.bits / 2 | one(b);
}

bool is_less(Type type, uint64_t a, uint64_t b) {
  return type.is_signed ? int64_t(a) < int64_t(b) : a < b;
}

bool compare(const Instruction& instruction, uint64_t a, uint64_t b) {
  check(instruction.operands.size() == 3 && instruction.operands[0].items.empty() &&
            instruction.has(kAnyOutcome),
        "not modelled");
  const Type type = instruction.types[0];
  a = extend(a, type), b = extend(b, type);
  if (!type.is_float()) {
    return instruction.has(a == b ? kEqual : is_less(type, a, b) ? kLess : kGreater);
  }
  const float x = to_float(type.kind, a), y = to_float(type.kind, b);
  return instruction.has(x == y ? kEqual : x < y ? kLess : x > y ? kGreater : kUnordered);
}

double float_result(const Instruction& instruction, double a, double b, double c) {
  const bool gives_nan = instruction.has(kKeepsNan) && (std::isnan(a) || std::isnan(b));
  switch (instruction.op) {
    case Op::kAdd:
      return a + b;
    case Op::kSub:
      return a - b;
    case Op::kMul:
      return a * b;
    case Op::kDiv:
      return a / b;
    case Op::kFma:
      return instruction.types[0].kind == Float::kF32 ? std::fmaf(a, b, c) : std::fma(a, b, c);
    case Op::kMin:
      return gives_nan ? NAN : std::fmin(a, b);
    case Op::kMax:
      return gives_nan ? NAN : std::fmax(a, b);
    case Op::kAbs:
      return std::abs(a);
    case Op::kNeg:
      return -a;
    case Op::kCopysign:
      return std::copysign(b, a);
    case Op::kEx2:
      return std::exp2(a);
    case Op::kRcp:
      return 1 / a;
    default:
      throw Fault("not modelled");
  }
}

uint64_t compute_floats(const Instruction& instruction, uint64_t a, uint64_t b, uint64_t c) {
  const Type type = instruction.types[0];
  const int lane_bits = type.lanes == 1 ? type.bits : type.bits / 2;
  const auto flushed = [&](double value) {
    return instruction.has(kFlushes) && std::abs(value) < 0x1p-126 ? std::copysign(0, value)
                                                                   : value;
  };
  uint64_t result = 0;
  for (int at = 0; at < type.bits; at += lane_bits) {
    const auto lane = [&](uint64_t bits) {
      return flushed(to_float(type.kind, low_bits(bits >> at, lane_bits)));
    };
    const double value = float_result(instruction, lane(a), lane(b), lane(c));
    result |= from_double(type.kind, flushed(value)) << at;
  }
  return result;
}

// `a` and `b` have been extended to 64 bits.
uint64_t compute_bits(const Instruction& instruction, uint64_t a, uint64_t b, uint64_t c,
                      uint64_t d) {
  const Type type = instruction.types[0];
  uint64_t result = 0;
  switch (instruction.op) {
    case Op::kAnd:
      return a & b;
    case Op::kOr:
      return a | b;
    case Op::kXor:
      return a ^ b;
    case Op::kNot:
      return ~a;
    case Op::kShf:
      return instruction.has(kLeft) ? (b << 32 | a) << c % 32 >> 32 : (b << 32 | a) >> c % 32;
    case Op::kPopc:
      return std::popcount(a);
    case Op::kClz:
      return type.bits - std::bit_width(a);
    case Op::kBfind:
      check(!type.is_signed, "not modelled");
      if (a == 0) return ~0u;
      return instruction.has(kShiftAmount) ? type.bits - std::bit_width(a) : std::bit_width(a) - 1;
    case Op::kBrev:
      for (int bit = 0; bit < type.bits; ++bit) result |= (a >> bit & 1) << (type.bits - 1 - bit);
      return result;
    case Op::kBfe: {
      const uint8_t first = b, length = c;
      if (length == 0) return 0;
      check(first + length <= type.bits, "not modelled");
      return extend(a >> first, {length, 1, type.is_signed});
    }
    case Op::kBfi: {
      const uint8_t first = c, length = d;
      if (first >= type.bits) return b;
      const uint64_t field = low_bits(~uint64_t{0}, length) << first;
      return (b & ~field) | (a << first & field);
    }
    case Op::kLop3:
      for (int row = 0; row < 8; ++row) {
        if (d >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
      }
      return result;
    case Op::kPrmt:
      for (int idx = 0; idx < 4; ++idx) {
        const uint8_t choice = c >> 4 * idx & 15, byte = (b << 32 | a) >> 8 * (choice & 7);
        const uint8_t sign = byte & 0x80 ? 0xff : 0;
        result |= uint64_t(choice & 8 ? sign : byte) << 8 * idx;
      }
      return result;
    default:
      throw Fault("not modelled");
  }
}

uint64_t compute_integers(const Instruction& instruction, uint64_t a, uint64_t b, uint64_t c,
                          uint64_t d) {
  // A division by zero gives an unspecified value, and a compiler may hoist one.
  constexpr uint64_t kUnspecified = 0xdeadbeef;
  const Type type = instruction.types[0];
  const uint32_t shift = b;  // It has 32 bits in any type.
  a = extend(a, type), b = extend(b, type);
  switch (instruction.op) {
    case Op::kAdd:
      return a + b;
    case Op::kSub:
      return a - b;
    case Op::kMul:
    case Op::kMad:
      if (!instruction.has(kHighHalf)) return a * b + c;
      if (type.is_signed) return (__int128_t(int64_t(a)) * int64_t(b) >> type.bits) + c;
      return (__uint128_t(a) * b >> type.bits) + c;
    case Op::kDiv:
      return b == 0 ? kUnspecified : type.is_signed ? int64_t(a) / int64_t(b) : a / b;
    case Op::kRem:
      return b == 0 ? kUnspecified : type.is_signed ? int64_t(a) % int64_t(b) : a % b;
    case Op::kMin:
      return is_less(type, a, b) ? a : b;
    case Op::kMax:
      return is_less(type, a, b) ? b : a;
    case Op::kAbs:
      return std::abs(int64_t(a));
    case Op::kNeg:
      return -a;
    case Op::kShl:
      return shift >= type.bits ? 0 : a << shift;
    case Op::kShr:
      if (type.is_signed) return int64_t(a) >> std::min(shift, 63u);
      return shift > 63 ? 0 : a >> shift;
    case Op::kDp4a:
      for (int at = 0; at < 32; at += 8) {
        c += extend(a >> at, {8, 1, type.is_signed}) *
             extend(b >> at, {8, 1, instruction.types[1].is_signed});
      }
      return c;
    default:
      return compute_bits(instruction, a, b, c, d);
  }
}

uint64_t result_of(const Thread& thread, const Instruction& instruction) {
  uint64_t sources[4] = {};
  for (size_t idx = 1; idx < instruction.operands.size(); ++idx) {
    sources[idx - 1] = thread.get(instruction.operands[idx]);
  }
  const auto [a, b, c, d] = sources;
  switch (instruction.op) {
    case Op::kCvt:
      return convert(instruction, a, b);
    case Op::kSelp:
      return c ? a : b;
    case Op::kSetp:
      return compare(instruction, a, b);
    case Op::kCvta: {
      const uint64_t window = generic_window(instruction.space);
      return instruction.has(kFromGeneric) ? a - window : a + window;
    }
    case Op::kMapa:
      check(instruction.space == Space::kCluster && b < thread.block->cluster->blocks.size(),
            "mapa to a block outside the cluster");
      return b << kRankShift | low_bits(a, kRankShift);
    default:
      return instruction.types[0].is_float() ? compute_floats(instruction, a, b, c)
                                             : compute_integers(instruction, a, b, c, d);
  }
}

}  // namespace

void compute(Thread& thread, const Instruction& instruction) {
  if (instruction.op == Op::kMov) return move(thread, instruction);
  thread.set(instruction.operands[0], result_of(thread, instruction));
}

}  // namespace executor
