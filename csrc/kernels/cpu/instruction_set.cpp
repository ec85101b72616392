#include <ATen/Version.h>

#include "kernels/cpu/kernels.h"

namespace torchqrnn::kernels::cpu {
namespace {

InstructionSet choose_instruction_set() {
#ifdef TORCHQRNN_X86
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") {
    return {"AVX512", AVX512::scan};
  }
  if (capability == "AVX2") {
    return {"AVX2", AVX2::scan};
  }
#endif
  return {"DEFAULT", DEFAULT::scan};
}

}  // namespace

const InstructionSet& instruction_set() {
  static const InstructionSet chosen = choose_instruction_set();
  return chosen;
}

}  // namespace torchqrnn::kernels::cpu
