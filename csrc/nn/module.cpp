#include "nn/common.h"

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

detail::SkipInitialization::SkipInitialization() {
  if (!std::exchange(skips_initialization, true)) {
    at::Generator generator = at::globalContext().defaultGenerator(at::kCPU);
    const std::scoped_lock lock(generator.mutex());
    generator_state_ = generator.get_state();
  }
}

detail::SkipInitialization::~SkipInitialization() {
  if (generator_state_.defined()) {
    skips_initialization = false;
    at::Generator generator = at::globalContext().defaultGenerator(at::kCPU);
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(generator_state_);
  }
}

bool detail::SkipInitialization::is_active() {
  return skips_initialization;
}

}  // namespace torchqrnn
