// What an opcode and its modifiers mean. One modifier that is not listed makes it unknown.
#include <cstdio>
#include <map>
#include <set>

#include "program.h"
#include "text.h"

namespace executor {
namespace {

// The first that is a prefix wins.
const std::pair<std::string, Op> kOps[] = {
    {"abs", Op::kAbs},
    {"add", Op::kAdd},
    {"and", Op::kAnd},
    {"atom", Op::kAtom},
    {"bar.sync", Op::kBarrier},
    {"bar.warp.sync", Op::kSyncWarp},
    {"barrier.cluster.arrive", Op::kClusterArrive},
    {"barrier.cluster.wait", Op::kClusterWait},
    {"barrier.sync", Op::kBarrier},
    {"bfe", Op::kBfe},
    {"bfi", Op::kBfi},
    {"bfind", Op::kBfind},
    {"bra", Op::kBranch},
    {"brev", Op::kBrev},
    {"clz", Op::kClz},
    {"copysign", Op::kCopysign},
    {"cp.async.bulk.prefetch.tensor", Op::kTmaPrefetch},
    {"cp.async.bulk.tensor", Op::kTma},
    {"cp.async.ca", Op::kCopy},
    {"cp.async.cg", Op::kCopy},
    {"cp.async.mbarrier.arrive.noinc", Op::kCopyArrive},
    {"cp.async.wait_all", Op::kCopyWait},
    {"cvt", Op::kCvt},
    {"cvta", Op::kCvta},
    {"div", Op::kDiv},
    {"dp4a", Op::kDp4a},
    {"elect.sync", Op::kElect},
    {"ex2", Op::kEx2},
    {"exit", Op::kReturn},
    {"fence", Op::kNothing},
    {"fma", Op::kFma},
    {"ld", Op::kLoad},
    {"ldmatrix.sync.aligned", Op::kLoadMatrix},
    {"lop3", Op::kLop3},
    {"mad", Op::kMad},
    {"mapa", Op::kMapa},
    {"max", Op::kMax},
    {"mbarrier.arrive", Op::kMbarrierArrive},
    {"mbarrier.expect_tx", Op::kMbarrierExpect},
    {"mbarrier.init", Op::kMbarrierInit},
    {"mbarrier.test_wait.parity", Op::kMbarrierTest},
    {"mbarrier.try_wait.parity", Op::kMbarrierTest},
    {"membar", Op::kNothing},
    {"min", Op::kMin},
    {"mma.sync.aligned.m16n8k8.row.col.f32", Op::kMma},
    {"mov", Op::kMov},
    {"mul", Op::kMul},
    {"nanosleep", Op::kSleep},
    {"neg", Op::kNeg},
    {"not", Op::kNot},
    {"or", Op::kOr},
    {"popc", Op::kPopc},
    {"prefetch", Op::kNothing},
    {"prmt", Op::kPrmt},
    {"rcp", Op::kRcp},
    {"red", Op::kRed},
    {"rem", Op::kRem},
    {"ret", Op::kReturn},
    {"selp", Op::kSelp},
    {"setmaxnreg", Op::kSetMaxRegisters},
    {"setp", Op::kSetp},
    {"shf", Op::kShf},
    {"shfl.sync.idx", Op::kShuffle},
    {"shl", Op::kShl},
    {"shr", Op::kShr},
    {"st", Op::kStore},
    {"sub", Op::kSub},
    {"trap", Op::kTrap},
    {"vote.sync.all", Op::kVote},
    {"wgmma.commit_group", Op::kWgmmaCommit},
    {"wgmma.fence", Op::kWgmmaFence},
    {"wgmma.mma_async", Op::kWgmma},
    {"wgmma.wait_group", Op::kWgmmaWait},
    {"xor", Op::kXor},
};

const std::map<std::string, uint32_t> kFlags = {
    {"lt", kLess},
    {"le", kLess | kEqual},
    {"eq", kEqual},
    {"ne", kLess | kGreater},
    {"gt", kGreater},
    {"ge", kGreater | kEqual},
    {"ltu", kLess | kUnordered},
    {"leu", kLess | kEqual | kUnordered},
    {"equ", kEqual | kUnordered},
    {"neu", kLess | kGreater | kUnordered},
    {"gtu", kGreater | kUnordered},
    {"geu", kGreater | kEqual | kUnordered},
    {"hi", kHighHalf},
    {"NaN", kKeepsNan},
    {"ftz", kFlushes},
    {"satfinite", kSaturates},
    {"to", kFromGeneric},
    {"shiftamt", kShiftAmount},
    {"expect_tx", kExpectsBytes},
    {"multicast::cluster", kMulticast},
    {"inc", kIncreases},
    {"aligned", kWholeWarp},
    {"acquire", kPolls},
    {"volatile", kPolls},
    {"trans", kTransposes},
    {"l", kLeft},
};

const std::map<std::string, Space> kSpaces = {
    {"global", Space::kGlobal},      {"shared", Space::kShared},
    {"shared::cta", Space::kShared}, {"shared::cluster", Space::kCluster},
    {"param", Space::kParam},        {"local", Space::kLocal}};

const std::set<std::string> kWithoutEffect = {
    // What an instruction does here anyway, or what its operands tell.
    "rn", "lo", "wide", "approx", "sync", "uni", "dec", "v2", "v4", "2d", "3d", "tile", "wrap", "r",
    "add", "mbarrier::complete_tx::bytes", "x1", "x2", "x4", "m8n8",
    // Memory is sequentially consistent, and has no caches.
    "release", "relaxed", "acq_rel", "cta", "cluster", "gpu", "sys", "nc", "L2", "L2::cache_hint",
    "L2::128B"};

// False if one is not known.
bool read_modifiers(const std::string& modifiers, Instruction& instruction) {
  int num_types = 0;
  for (const std::string& word : split(modifiers, '.')) {
    if (num_types < 3 && read_type(word, instruction.types[num_types])) {
      ++num_types;
    } else if (kFlags.contains(word)) {
      instruction.flags |= kFlags.at(word);
    } else if (kSpaces.contains(word)) {
      // A copy names its destination first.
      if (instruction.space == Space::kGeneric) instruction.space = kSpaces.at(word);
    } else if (!kWithoutEffect.contains(word) &&
               std::sscanf(word.c_str(), "m64n%dk", &instruction.columns) != 1) {
      return false;
    }
  }
  return true;
}

}  // namespace

bool read_type(const std::string& word, Type& type) {
  static const auto kTypes = [] {
    std::map<std::string, Type> types = {{"pred", {1}},
                                         {"f32", {32, 1, true, Float::kF32}},
                                         {"f16", {16, 1, true, Float::kF16}},
                                         {"f16x2", {32, 2, true, Float::kF16}},
                                         {"bf16", {16, 1, true, Float::kBf16}},
                                         {"bf16x2", {32, 2, true, Float::kBf16}},
                                         {"e4m3", {8, 1, true, Float::kE4m3}},
                                         {"e4m3x2", {16, 2, true, Float::kE4m3}},
                                         {"e5m2", {8, 1, true, Float::kE5m2}}};
    for (uint8_t bits : {8, 16, 32, 64}) {
      for (char letter : {'b', 'u', 's'}) {
        types[letter + std::to_string(bits)] = {bits, 1, letter == 's'};
      }
    }
    return types;
  }();
  const auto found = kTypes.find(word);
  if (found != kTypes.end()) type = found->second;
  return found != kTypes.end();
}

void read_opcode(const std::string& opcode, Instruction& instruction) {
  const std::string dotted = opcode + ".";
  for (const auto& [prefix, op] : kOps) {
    if (!dotted.starts_with(prefix) || dotted[prefix.size()] != '.') continue;
    if (prefix == "bar.sync") instruction.flags |= kWholeWarp;
    if ((op == Op::kAtom || op == Op::kRed) && opcode.find(".add.") == opcode.npos) return;
    if (op == Op::kNothing || opcode == prefix ||
        read_modifiers(opcode.substr(prefix.size() + 1), instruction)) {
      instruction.op = op;
    }
    return;
  }
}

}  // namespace executor
