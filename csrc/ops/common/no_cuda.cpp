// Stands in for the CUDA kernels in a CPU-only build.
#include "ops/levels/backend.h"
#include "ops/window/window.h"

namespace torchqrnn::ops {
namespace {

[[noreturn]] void explain_rebuild() {
  TORCH_CHECK(false,
              "torchqrnn was built without CUDA but got a CUDA tensor. Install the CUDA toolkit "
              "that matches torch.version.cuda, put nvcc on PATH, and rebuild from the source "
              "folder with `pip install --force-reinstall --no-deps --no-cache-dir .` or "
              "`make clean build`.");
}

}  // namespace

at::Tensor scan_on_cuda(const kernels::ScanArgs&, const Rule&, ScanPass, const at::Tensor&) {
  explain_rebuild();
}

void window_on_cuda(const kernels::WindowArgs&, bool, const at::Tensor&) {
  explain_rebuild();
}

const levels::Backend& levels::cuda_backend() {
  explain_rebuild();
}

}  // namespace torchqrnn::ops
