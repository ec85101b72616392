#include <torch/library.h>
#include <torchqrnn/nn/module.h>

#include "ops/common/checks.h"

namespace torchqrnn {
namespace {

at::Tensor& leave_unfilled(at::Tensor& self, double /*first*/, double /*second*/,
                           std::optional<at::Generator> /*generator*/) {  // NOLINT(performance-*)
  return self;
}

}  // namespace

std::vector<std::int64_t> Windows::per_layer(std::int64_t num_layers) const {
  TORCH_CHECK_VALUE(shared_ || std::ssize(sizes_) == num_layers, "window must be one size or ",
                    num_layers, ", one per layer, got ", at::IntArrayRef(sizes_));
  for (const std::int64_t size : sizes_) {
    ops::check_positive("window", size);
  }
  return shared_ ? std::vector<std::int64_t>(num_layers, sizes_[0]) : sizes_;
}

// What SkipInitialization switches on. Torch reserves this key for the purpose and leaves it empty.
TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, DeferredInit, library) {
  library.impl("uniform_", TORCH_FN(leave_unfilled));
  library.impl("normal_", TORCH_FN(leave_unfilled));
}

}  // namespace torchqrnn
