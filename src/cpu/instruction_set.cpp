#include "cpu/backend.hpp"

namespace ragtile::cpu {

InstructionSet best_instruction_set() {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  // Only on AMD's processors is the dot product of BF16 pairs known to beat two multiply-adds.
  const bool bf16 = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
  if (avx2 && avx512 && bf16) return InstructionSet::kAvx512Bf16;
  if (avx2) return avx512 ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
#endif
  return InstructionSet::kBaseline;
}

}  // namespace ragtile::cpu
