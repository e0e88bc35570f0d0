// A parsed kernel.
#pragma once

#include "executor.h"

namespace executor {

enum class Op : uint8_t {
  kUnknown,  // Not modelled: a fault if it runs.
  kNothing,  // A fence or a hint.

  // These write their first operand from registers alone.
  kMov,
  kAdd,
  kSub,
  kMul,
  kMad,
  kFma,
  kDiv,
  kRem,
  kMin,
  kMax,
  kAbs,
  kNeg,
  kAnd,
  kOr,
  kXor,
  kNot,
  kShl,
  kShr,
  kShf,
  kSetp,
  kSelp,
  kCvt,
  kCvta,
  kLop3,
  kPrmt,
  kBfi,
  kBfe,
  kBfind,
  kBrev,
  kPopc,
  kClz,
  kDp4a,
  kCopysign,
  kEx2,
  kRcp,
  kMapa,

  kBranch,
  kReturn,
  kTrap,
  kSleep,
  kTimer,

  kLoad,
  kStore,
  kAtom,
  kRed,

  kShuffle,
  kVote,
  kElect,
  kSyncWarp,
  kLoadMatrix,
  kMma,
  kSetMaxRegisters,

  kBarrier,
  kClusterArrive,
  kClusterWait,

  kMbarrierInit,
  kMbarrierArrive,
  kMbarrierExpect,
  kMbarrierTest,

  kCopy,
  kCopyArrive,
  kCopyWait,
  kTma,
  kTmaPrefetch,

  kWgmma,
  kWgmmaFence,
  kWgmmaCommit,
  kWgmmaWait,
};

constexpr bool is_arithmetic(Op op) { return op >= Op::kMov && op <= Op::kMapa; }

enum class Space : uint8_t { kGeneric, kGlobal, kShared, kCluster, kParam, kLocal };
enum class Float : uint8_t { kNone, kF32, kF16, kBf16, kE4m3, kE5m2 };

struct Type {
  uint8_t bits = 0;  // Of all lanes together.
  uint8_t lanes = 1;
  bool is_signed = false;
  Float kind = Float::kNone;

  bool is_float() const { return kind != Float::kNone; }
};

// Modifiers that change what an instruction does.
enum Flag : uint32_t {
  // A comparison is the set of outcomes for which it holds.
  kLess = 1 << 0,
  kEqual = 1 << 1,
  kGreater = 1 << 2,
  kUnordered = 1 << 3,
  kAnyOutcome = kLess | kEqual | kGreater | kUnordered,

  kHighHalf = 1 << 4,
  kKeepsNan = 1 << 5,
  kFlushes = 1 << 6,
  kSaturates = 1 << 7,
  kFromGeneric = 1 << 8,
  kShiftAmount = 1 << 9,
  kExpectsBytes = 1 << 10,
  kMulticast = 1 << 11,
  kIncreases = 1 << 12,
  kWholeWarp = 1 << 13,
  kPolls = 1 << 14,
  kTransposes = 1 << 15,
  kLeft = 1 << 16,
};

// A register plus a constant. Register 0 holds zero.
struct Operand {
  uint32_t reg = 0;
  uint8_t bits = 64;
  bool negated = false;
  uint64_t constant = 0;
  std::vector<Operand> items;  // Those of `{a, b}` or `a|b`, or a tensor's coordinates.
};

struct Instruction {
  Op op = Op::kUnknown;
  Space space = Space::kGeneric;
  Type types[3];
  uint32_t flags = 0;
  int columns = 0;  // Of a wgmma.
  int target = 0;   // Of a branch.
  mutable bool has_run = false;
  Operand guard = {.negated = true};
  std::vector<Operand> operands;
  std::string text;

  bool has(Flag flag) const { return flags & flag; }
};

// Every thread's first registers. The last holds the address of dynamic shared memory.
inline constexpr const char* kSpecialRegisters[] = {"zero",
                                                    "_",
                                                    "%laneid",
                                                    "%envreg1",
                                                    "%envreg2",
                                                    "%cluster_ctarank",
                                                    "%tid.x",
                                                    "%tid.y",
                                                    "%tid.z",
                                                    "%ntid.x",
                                                    "%ntid.y",
                                                    "%ntid.z",
                                                    "%ctaid.x",
                                                    "%ctaid.y",
                                                    "%ctaid.z",
                                                    "%nctaid.x",
                                                    "%nctaid.y",
                                                    "%nctaid.z",
                                                    "%cluster_ctaid.x",
                                                    "%cluster_ctaid.y",
                                                    "%cluster_ctaid.z",
                                                    "%cluster_nctaid.x",
                                                    "%cluster_nctaid.y",
                                                    "%cluster_nctaid.z",
                                                    "%clusterid.x",
                                                    "%clusterid.y",
                                                    "%clusterid.z",
                                                    "dynamic shared memory"};

struct Kernel {
  struct Param {
    size_t offset, bytes;
  };
  std::vector<Param> params;
  std::vector<Instruction> code;
  uint32_t num_registers = 0, local_bytes = 0, max_threads = 1024;
};

// opcodes.cc
bool read_type(const std::string& word, Type& type);
void read_opcode(const std::string& opcode, Instruction& instruction);

// parser.cc. `text` starts at an `.entry`, and has no comments.
Kernel parse_kernel(const std::string& text, const std::string& shared_symbol);

// registers.cc
void share_registers(Kernel& kernel);

}  // namespace executor
