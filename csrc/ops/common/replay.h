// Gradients that have gradients of their own, from computing a result again with operators.
#pragma once

#include <torch/csrc/autograd/autograd.h>

namespace torchqrnn::ops {

/// The gradient of each input that requires one, given those of `compute(inputs)`. Any of the
/// tensors may be undefined.
template <typename Compute>
torch::autograd::variable_list replayed_grads(torch::autograd::variable_list inputs,
                                              at::TensorList grads, const Compute& compute) {
  using torch::autograd::variable_list;
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode record(true);
  // Fresh aliases keep the derivatives partial, even where one input was computed from another.
  variable_list sources;
  std::vector<std::size_t> slots;
  for (std::size_t slot = 0; slot < inputs.size(); ++slot) {
    if (inputs[slot].defined() && inputs[slot].requires_grad()) {
      sources.push_back(inputs[slot] = inputs[slot].alias());
      slots.push_back(slot);
    }
  }
  const variable_list results = compute(inputs);
  variable_list roots;
  variable_list root_grads;
  for (std::size_t index = 0; index < results.size(); ++index) {
    if (grads[index].defined() && results[index].requires_grad()) {
      roots.push_back(results[index]);
      root_grads.push_back(grads[index]);
    }
  }
  variable_list input_grads(inputs.size());
  if (!roots.empty()) {
    const variable_list found = torch::autograd::grad(roots, sources, root_grads, create_graph,
                                                      create_graph, /*allow_unused=*/true);
    for (std::size_t index = 0; index < slots.size(); ++index) {
      input_grads[slots[index]] = found[index];
    }
  }
  return input_grads;
}

}  // namespace torchqrnn::ops
