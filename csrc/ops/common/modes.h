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

/// By the compiler or an export. A mode that only watches, such as a counter of flops, is none.
bool is_being_traced();

/// The size's value, or a symbolic one's in the example that is traced. It adds no guard.
std::int64_t example_size(const c10::SymInt& size);

/// Only Python can read that value, and only Python makes symbolic sizes.
extern std::int64_t (*read_size_hint)(const c10::SymInt& size);

/// Whether the tensor holds real values, and no tracer would bake in what is decided from them.
bool is_concrete(const at::Tensor& tensor);

/// Whether no mode, tracer or transform is watching this thread's operators.
bool is_unobserved();

/// Whether a CUDA graph is being captured on the tensor's device.
bool is_capturing(const at::Tensor& tensor);

}  // namespace torchqrnn::ops
