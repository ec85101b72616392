// Registers the CPU scan, in the instruction set that torch itself uses.
#include <ATen/Version.h>
#include <torch/library.h>

#include "kernels/cpu/scan.h"
#include "ops/scan/backend.h"

namespace torchqrnn::ops::cpu {
namespace {

struct Build {
  const char* name;
  decltype(&DEFAULT::scan) scan;
};

Build choose_build() {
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

const Build& chosen_build() {
  static const Build build = choose_build();
  return build;
}

void run_scan(const ScanArgs& args, Rule rule, bool backward, const at::Tensor& like) {
  chosen_build().scan(args, rule, element_of(like), backward);
}

}  // namespace

const char* instruction_set() {
  return chosen_build().name;
}

TORCH_LIBRARY_IMPL(torchqrnn, CPU, library) {
  register_scan<run_scan>(library);
}

}  // namespace torchqrnn::ops::cpu
