#include <ATen/core/dispatch/Dispatcher.h>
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

// Torch reserves this key for the purpose and leaves it empty, but torchdistx fills it. So it is
// taken only when a module is first cloned, and only if it is free.
c10::DispatchKeySet detail::SkipInitialization::keys() {
  static constexpr auto kKey = c10::DispatchKey::DeferredInit;
  static const bool is_ours = [] {
    if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kKey)) {
      return false;
    }
    static torch::Library others(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
    static torch::Library aten(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
    others.fallback(torch::CppFunction::makeFallthrough());
    aten.impl("uniform_", TORCH_FN(leave_unfilled));
    aten.impl("normal_", TORCH_FN(leave_unfilled));
    return true;
  }();
  return is_ours ? c10::DispatchKeySet(kKey) : c10::DispatchKeySet();
}

}  // namespace torchqrnn
