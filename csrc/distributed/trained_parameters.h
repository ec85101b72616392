// The parameters that a Reducer averages, and what can silently part them from it.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/nn/module.h>

namespace torchqrnn::parallel::detail {

class TrainedParameters {
 public:
  explicit TrainedParameters(const torch::nn::Module& module);

  /// The Reducer hooks each parameter's gradient accumulator, which `torch::load` and `to()` take
  /// away. This puts it back, or raises if the parameter is no longer what the buckets expect.
  void reattach(const torch::nn::Module& module) const;

  /// Raises if, since `forget_use`, some parameters got a gradient and others none.
  void check_all_were_used() const;
  void forget_use() const;

  /// A tied parameter comes once.
  std::vector<at::Tensor> tensors;
  std::unordered_map<std::size_t, std::string> names;
  std::vector<bool> are_sparse;

 private:
  using Accumulator = decltype(torch::autograd::impl::grad_accumulator(std::declval<at::Tensor>()));

  struct Wrapped {
    at::TensorOptions options;
    at::DimVector sizes;
    Accumulator accumulator;
    std::shared_ptr<bool> is_used;
  };

  std::vector<Wrapped> wrapped_;
};

}  // namespace torchqrnn::parallel::detail
