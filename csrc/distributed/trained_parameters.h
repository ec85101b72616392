// The parameters that a Reducer averages, and what can silently part them from it.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/nn/modules/embedding.h>

#include "distributed/collectives.h"

namespace torchqrnn::parallel::detail {

class TrainedParameters {
 public:
  explicit TrainedParameters(const torch::nn::Module& module) {
    for (const auto& [name, tensor] : list_trained(module)) {
      names[tensors.size()] = name;
      tensors.push_back(tensor);
      are_sparse.push_back(has_sparse_gradient<torch::nn::Embedding>(module, tensor) ||
                           has_sparse_gradient<torch::nn::EmbeddingBag>(module, tensor));
      const Wrapped& wrapped = wrapped_.emplace_back(
          Wrapped{tensor.options(), at::DimVector(tensor.sizes()),
                  torch::autograd::impl::grad_accumulator(tensor), std::make_shared<bool>()});
      wrapped.accumulator->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
          [is_used = wrapped.is_used](const std::vector<at::Tensor>& outputs, const auto&) {
            *is_used = true;
            return outputs;
          }));
    }
    TORCH_CHECK_VALUE(!tensors.empty(),
                      "DistributedDataParallel needs a parameter that requires a gradient");
  }

  /// The Reducer hooks each parameter's gradient accumulator, which `torch::load` and `to()` take
  /// away. This puts it back, or raises if the parameter is no longer what the buckets expect.
  void reattach(const torch::nn::Module& module) const {
    std::unordered_set<const void*> known;
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      const at::Tensor& tensor = tensors[index];
      const Wrapped& wrapped = wrapped_[index];
      TORCH_CHECK(tensor.sizes() == at::IntArrayRef(wrapped.sizes) &&
                      tensor.dtype() == wrapped.options.dtype() &&
                      tensor.device() == wrapped.options.device(),
                  "DistributedDataParallel wrapped '", names.at(index), "' as ",
                  at::IntArrayRef(wrapped.sizes), " ", wrapped.options.dtype(), " on ",
                  wrapped.options.device(), ", and now finds ", tensor.sizes(), " ", tensor.dtype(),
                  " on ", tensor.device(), ". Wrap the module again after such a change.");
      // Which kind of weak pointer this is depends on torch's version.
      using Weak = decltype(torch::autograd::AutogradMeta::grad_accumulator_);
      torch::autograd::impl::set_grad_accumulator(tensor, Weak(wrapped.accumulator));
      known.insert(tensor.unsafeGetTensorImpl());
    }
    for (const auto& [name, tensor] : list_trained(module)) {
      TORCH_CHECK(known.contains(tensor.unsafeGetTensorImpl()), "'", name,
                  "' was added, replaced or unfrozen after DistributedDataParallel wrapped its "
                  "module, so it would not be averaged. Wrap the module again.");
    }
  }

  /// Raises if, since `forget_use`, some parameters got a gradient and others none.
  void check_all_were_used() const {
    std::vector<std::string> unused;
    for (std::size_t index = 0; index < wrapped_.size(); ++index) {
      if (!*wrapped_[index].is_used) {
        unused.push_back(names.at(index));
      }
    }
    TORCH_CHECK(unused.empty() || unused.size() == wrapped_.size(),
                "The last backward gave no gradient to ", c10::Join(", ", unused),
                ", so DistributedDataParallel could not average the others. Set "
                "find_unused_parameters in DistributedOptions, or freeze them before wrapping.");
  }

  void forget_use() const {
    for (const Wrapped& wrapped : wrapped_) {
      *wrapped.is_used = false;
    }
  }

  /// A tied parameter comes once.
  std::vector<at::Tensor> tensors;
  std::unordered_map<std::size_t, std::string> names;
  std::vector<bool> are_sparse;

 private:
  static NamedTensors list_trained(const torch::nn::Module& module) {
    NamedTensors trained;
    std::unordered_set<const void*> listed;
    for (const auto& parameter : module.named_parameters()) {
      if (parameter->requires_grad() && listed.insert(parameter->unsafeGetTensorImpl()).second) {
        trained.emplace_back(parameter.key(), *parameter);
      }
    }
    return trained;
  }

  template <typename Embedding>
  static bool has_sparse_gradient(const torch::nn::Module& module, const at::Tensor& parameter) {
    const auto* embedding = module.as<Embedding>();
    if (embedding != nullptr && embedding->options.sparse() &&
        embedding->weight.is_same(parameter)) {
      return true;
    }
    return std::ranges::any_of(module.children(), [&](const auto& child) {
      return has_sparse_gradient<Embedding>(*child, parameter);
    });
  }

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
