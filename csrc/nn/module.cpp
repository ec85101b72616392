#include <ATen/Context.h>
#include <torchqrnn/nn/module.h>

#include "ops/common/checks.h"

namespace torchqrnn {
namespace {

thread_local bool skips_initialization = false;

}  // namespace

std::vector<std::int64_t> Windows::per_layer(std::int64_t num_layers) const {
  TORCH_CHECK_VALUE(shared_ || std::ssize(sizes_) == num_layers, "window must be one size or ",
                    num_layers, ", one per layer, got ", at::IntArrayRef(sizes_));
  for (const std::int64_t size : sizes_) {
    ops::check_positive("window", size);
  }
  return shared_ ? std::vector<std::int64_t>(num_layers, sizes_[0]) : sizes_;
}

detail::KeepGenerator::KeepGenerator(at::Device device)
    : generator_(at::globalContext().defaultGenerator(device)) {
  const std::scoped_lock lock(generator_.mutex());
  state_ = generator_.get_state();
}

detail::KeepGenerator::~KeepGenerator() {
  const std::scoped_lock lock(generator_.mutex());
  generator_.set_state(state_);
}

detail::SkipInitialization::SkipInitialization() {
  if (!skips_initialization) {
    outermost_.emplace(at::kCPU);
    skips_initialization = true;
  }
}

detail::SkipInitialization::~SkipInitialization() {
  skips_initialization = !outermost_;
}

bool detail::SkipInitialization::is_active() {
  return skips_initialization;
}

}  // namespace torchqrnn
