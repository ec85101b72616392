#include "kernels/cpu/kernels.h"
#include "ops/scan/backend.h"

namespace torchqrnn::ops {

at::Tensor scan_on_cpu(const kernels::ScanArgs& args, const Rule& rule, ScanPass pass,
                       const at::Tensor& like) {
  kernels::cpu::instruction_set().scan(args, rule, element_of(like), pass != ScanPass::Forward);
  return {};
}

TORCH_LIBRARY_IMPL(torchqrnn, CPU, library) {
  ScanBackend<scan_on_cpu>::implement(library);
}

}  // namespace torchqrnn::ops
