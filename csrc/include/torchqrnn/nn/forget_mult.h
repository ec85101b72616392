#pragma once

#include <torchqrnn/nn/module.h>

namespace torchqrnn {

struct ForgetMultOptions {
  TORCH_ARG(bool, reverse) = false;
  TORCH_ARG(bool, batch_first) = false;
};

/// `forget_mult` as a module.
class ForgetMultImpl : public detail::Module<ForgetMultImpl> {
 public:
  explicit ForgetMultImpl(const ForgetMultOptions& options = {}) : options(options) {}

  void reset() override {}
  void pretty_print(std::ostream& stream) const override;

  at::Tensor forward(const at::Tensor& f, const at::Tensor& x, const at::Tensor& hidden_init = {});

  ForgetMultOptions options;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({2, torch::nn::AnyValue(at::Tensor())})
};

TORCH_MODULE(ForgetMult);

}  // namespace torchqrnn
