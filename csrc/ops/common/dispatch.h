// Helpers for implementing operators, and for calling them through the dispatcher.
#pragma once

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "ops/common/modes.h"

namespace torchqrnn::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

template <typename Signature>
c10::TypedOperatorHandle<Signature> find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

/// Implements an operator by other operators, which autograd, vmap and the compiler look through.
template <typename Function>
void implement_composite(torch::Library& library, const char* name, Function function) {
  for (const auto key : {c10::DispatchKey::CompositeImplicitAutograd,
                         c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    library.impl(name, torch::dispatch(key, function));
  }
}

/// Implements an operator for each device by one function, which asks its tensors where they are.
template <typename Function>
void implement_kernel(torch::Library& library, const char* name, Function function) {
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
    library.impl(name, torch::dispatch(key, function));
  }
}

/// A backward pass that runs `compute(inputs)` again, and lets autograd differentiate that. Unlike
/// a kernel's, the gradients that it returns can be differentiated again.
///
/// `grads` are those of the results. Any of the tensors may be undefined.
template <typename Compute>
variable_list recomputed_grads(variable_list inputs, at::TensorList grads, const Compute& compute) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode record(true);
  // Fresh aliases keep the derivatives partial, even where one input was computed from another.
  variable_list aliases;
  for (at::Tensor& input : inputs) {
    if (needs_grad({input})) {
      aliases.push_back(input = input.alias());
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
  const variable_list found = roots.empty()
                                  ? variable_list(aliases.size())
                                  : torch::autograd::grad(roots, aliases, root_grads, create_graph,
                                                          create_graph, /*allow_unused=*/true);
  auto next = found.begin();
  return c10::fmap(inputs, [&](const at::Tensor& input) {
    return needs_grad({input}) ? *next++ : at::Tensor();
  });
}

}  // namespace torchqrnn::ops
