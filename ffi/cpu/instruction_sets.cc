#include "cpu/instruction_sets.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace megamoe::cpu {

std::vector<const InstructionSet*> supported_instruction_sets() {
  std::vector<const InstructionSet*> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi")) {
        sets.push_back(&kAvx512Bf16);
      }
      sets.push_back(&kAvx512Vnni);
    }
    sets.push_back(&kAvx512);
  }
  // F16C is older than AVX2 and part of the same x86-64-v3 level.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&kAvx2);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&kNeonDot);
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
  sets.push_back(&kNeonDot);
#endif
  sets.push_back(&kPortable);
  return sets;
}

const Product& product_of(const MoeFormat& format, const InstructionSet& isa) {
  const Product* product = isa.product_for(format.weights, format.rows);
  if (!product) throw no_kernel_for(format);
  return *product;
}

}  // namespace megamoe::cpu
