#include "kernels/cpu/kernels.h"
#include "ops/window/backend.h"

namespace torchqrnn::ops {

void window_on_cpu(const kernels::WindowArgs& args, bool backward, const at::Tensor& like) {
  kernels::cpu::window(args, element_of(like), backward);
}

TORCH_LIBRARY_IMPL(torchqrnn, CPU, library) {
  WindowBackend<window_on_cpu>::implement(library);
}

}  // namespace torchqrnn::ops
