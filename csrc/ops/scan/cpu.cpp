#include "kernels/cpu/kernels.h"
#include "ops/scan/backend.h"

namespace torchqrnn::ops {
namespace {

void scan_on_cpu(const kernels::ScanArgs& args, const Rule& rule, bool backward,
                 const at::Tensor& like) {
  kernels::cpu::instruction_set().scan(args, rule, element_of(like), backward);
}

}  // namespace

TORCH_LIBRARY_IMPL(torchqrnn, CPU, library) {
  ScanBackend<scan_on_cpu>::implement(library);
}

}  // namespace torchqrnn::ops
