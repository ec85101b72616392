// Stands in for the CUDA kernels in a CPU-only build.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace torchqrnn::ops::cuda {
namespace {

void explain_rebuild(const c10::OperatorHandle& /*op*/, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK(false,
              "torchqrnn was built without CUDA but got a CUDA tensor. Install the CUDA toolkit "
              "that matches torch.version.cuda, put nvcc on PATH, and rebuild from the source "
              "folder with `pip install --force-reinstall --no-deps --no-cache-dir .` or "
              "`make clean build`.");
}

}  // namespace

TORCH_LIBRARY_IMPL(torchqrnn, CUDA, library) {
  for (const char* name : {"_sequence_scan", "_sequence_scan_backward", "_sequence_window",
                           "_sequence_window_backward", "_linear"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<explain_rebuild>());
  }
}

}  // namespace torchqrnn::ops::cuda
