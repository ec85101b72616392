// Which kind of differentiation, tracing or capture a call is under.
#pragma once

#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <initializer_list>

#include "ops/common/checks.h"

namespace torchqrnn::ops {

inline bool needs_grad(std::initializer_list<OptionalTensor> tensors) {
  return at::GradMode::is_enabled() &&
         std::any_of(tensors.begin(), tensors.end(), [](const OptionalTensor& tensor) {
           return is_given(tensor) && tensor->requires_grad();
         });
}

/// Under torch.func or forward-mode AD, where a torch::autograd::Function cannot run.
inline bool is_transformed(std::initializer_list<OptionalTensor> tensors) {
  constexpr c10::DispatchKeySet kWrappers(
      {c10::DispatchKey::FuncTorchGradWrapper, c10::DispatchKey::FuncTorchBatched});
  return std::any_of(tensors.begin(), tensors.end(), [&](const OptionalTensor& tensor) {
    return is_given(tensor) &&
           (tensor->key_set().has_any(kWrappers) || tensor->_fw_grad(/*level=*/0).defined());
  });
}

/// Whether the tensor holds real values, and no tracer would bake in what is decided from them.
bool is_concrete(const at::Tensor& tensor);

/// Whether no mode, tracer or transform is watching this thread's operators.
bool is_unobserved();

/// Whether the tensor is undefined, or no more than its memory and its backward graph.
bool is_plain(const at::Tensor& tensor);

/// Whether a CUDA graph is being captured on the tensor's device.
bool is_capturing(const at::Tensor& tensor);

}  // namespace torchqrnn::ops
