// What the scenarios share. Each checks for itself, and raises.
#pragma once

#include <c10/util/env.h>
#include <torch/nn/modules/embedding.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>
#include <torchqrnn/torchqrnn.h>

#include <map>
#include <sstream>

namespace torchqrnn::testing {

using parallel::DistributedDataParallel;
using parallel::DistributedOptions;
using parallel::ProcessGroup;
using Scenarios = std::map<std::string, void (*)(const ProcessGroup&, at::Device)>;

Scenarios ddp_scenarios();
Scenarios ddp_mode_scenarios();
Scenarios sequence_scenarios();

inline void require_close(const at::Tensor& actual, const at::Tensor& expected,
                          double tolerance = 1e-11) {
  TORCH_CHECK(actual.sizes() == expected.sizes(), actual.sizes(), " is not ", expected.sizes());
  if (expected.numel() > 0) {
    const auto error = (actual.to(expected.device()) - expected).abs().max().item<double>();
    TORCH_CHECK(error <= tolerance * expected.abs().max().item<double>(), "off by ", error);
  }
}

inline void require_same_weights(const torch::nn::Module& actual,
                                 const torch::nn::Module& expected) {
  for (std::size_t index = 0; index < expected.parameters().size(); ++index) {
    require_close(actual.parameters().at(index), expected.parameters()[index]);
  }
}

template <typename Function>
void require_failure(const Function& function, const std::string& expected) {
  std::string message = "no error";
  try {
    function();
  } catch (const std::exception& error) {
    message = error.what();
  }
  TORCH_CHECK(message.find(expected) != std::string::npos, "'", expected, "' is not in: ", message);
}

inline at::Tensor own_piece(const at::Tensor& whole, int dim, const ProcessGroup& group) {
  return whole.tensor_split(group->getSize(), dim)[group->getRank()];
}

template <typename Holder>
Holder placed(Holder module, at::Device device) {
  module->to(device, torch::kDouble);
  return module;
}

/// One step of gradient descent.
inline void descend(torch::nn::Module& model, const at::Tensor& loss) {
  model.zero_grad();
  loss.backward();
  torch::optim::SGD(model.parameters(), 0.5).step();
}

/// Spoils the weights between saving and loading them, so that the load counts.
inline void save_and_resume(const std::shared_ptr<torch::nn::Module>& module) {
  std::stringstream file;
  torch::save(module, file);
  for (const at::Tensor& parameter : module->parameters()) {
    parameter.detach().zero_();
  }
  torch::load(module, file);
}

template <typename Result>
at::Tensor mean_loss(const Result& result) {
  const auto& [output, state] = result;
  return output.sin().mean() + std::get<1>(state).cos().mean();
}

}  // namespace torchqrnn::testing
