// Helpers for implementing operators and calling them through the dispatcher.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace torchqrnn::ops {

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

}  // namespace torchqrnn::ops
