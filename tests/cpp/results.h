// Treats any result of a recurrent module as a list of tensors.
#pragma once

#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/utils/rnn.h>
#include <torchqrnn/nn/module.h>

#include <tuple>
#include <vector>

namespace torchqrnn::testing {

template <typename Value>
std::vector<at::Tensor> all_tensors(const Value& value) {
  if constexpr (std::is_same_v<Value, at::Tensor>) {
    return {value};
  } else if constexpr (std::is_same_v<Value, std::vector<at::Tensor>>) {
    return value;
  } else if constexpr (std::is_same_v<Value, QRNNState>) {
    return {value.cell, value.history};
  } else if constexpr (std::is_same_v<Value, torch::nn::utils::rnn::PackedSequence>) {
    return {value.data()};
  } else {
    std::vector<at::Tensor> all;
    const auto append = [&](const std::vector<at::Tensor>& more) {
      all.insert(all.end(), more.begin(), more.end());
    };
    std::apply([&](const auto&... parts) { (append(all_tensors(parts)), ...); }, value);
    return all;
  }
}

/// Of the sum of the sines of all results. An unused source gets zeros.
template <typename Value>
std::vector<at::Tensor> gradients(const Value& results, const std::vector<at::Tensor>& sources) {
  at::Tensor loss = torch::zeros({}, torch::kDouble);
  for (const at::Tensor& result : all_tensors(results)) {
    loss = loss + result.to(torch::kDouble).sin().sum().cpu();
  }
  for (const at::Tensor& source : sources) {
    loss = loss + source.flatten().narrow(0, 0, 0).sum().cpu();
  }
  return torch::autograd::grad({loss}, sources, {}, /*retain_graph=*/true);
}

}  // namespace torchqrnn::testing
