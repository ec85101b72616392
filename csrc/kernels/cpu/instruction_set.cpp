#include <ATen/Version.h>

#include "kernels/cpu/kernels.h"

namespace torchqrnn::kernels::cpu {
namespace {

InstructionSet choose_instruction_set() {
#ifdef TORCHQRNN_X86
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") {
    return {"AVX512", AVX512::scan, AVX512::gemm, AVX512::int8_gemm, AVX512::pack_weight};
  }
  if (capability == "AVX2") {
    return {"AVX2", AVX2::scan, AVX2::gemm, AVX2::int8_gemm, AVX2::pack_weight};
  }
#endif
  return {"DEFAULT", DEFAULT::scan, DEFAULT::gemm, DEFAULT::int8_gemm, DEFAULT::pack_weight};
}

}  // namespace

const InstructionSet& instruction_set() {
  static const InstructionSet chosen = choose_instruction_set();
  return chosen;
}

bool is_amd() {
#ifdef TORCHQRNN_X86
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

}  // namespace torchqrnn::kernels::cpu
