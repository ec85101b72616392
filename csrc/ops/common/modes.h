// Which kind of differentiation, tracing or capture a call is under.
#pragma once

#include "ops/common/checks.h"

namespace torchqrnn::ops {

inline bool needs_grad(std::initializer_list<OptionalTensor> tensors) {
  return at::GradMode::is_enabled() &&
         std::any_of(tensors.begin(), tensors.end(), [](const OptionalTensor& tensor) {
           return is_given(tensor) && tensor->requires_grad();
         });
}

/// True under torch.func or forward-mode AD, where a torch::autograd::Function cannot run.
inline bool is_transformed(std::initializer_list<OptionalTensor> tensors) {
  constexpr c10::DispatchKeySet kWrappers(
      {c10::DispatchKey::FuncTorchGradWrapper, c10::DispatchKey::FuncTorchBatched});
  return std::any_of(tensors.begin(), tensors.end(), [&](const OptionalTensor& tensor) {
    return is_given(tensor) &&
           (tensor->key_set().has_any(kWrappers) || tensor->_fw_grad(/*level=*/0).defined());
  });
}

/// True while the compiler or an export traces. A mode that only watches, such as a counter of
/// flops, does not count.
bool is_being_traced();

/// Returns the size, or for a symbolic one its value in the traced example. It adds no guard.
std::int64_t example_size(const c10::SymInt& size);

/// The extension module sets this, since only Python can read that value. Only Python makes
/// symbolic sizes, too.
extern std::int64_t (*read_size_hint)(const c10::SymInt& size);

/// True if the tensor holds real values, and no tracer would bake in what is decided from them.
bool is_concrete(const at::Tensor& tensor);

/// True if the tensor's memory does not hold its values: a negation is pending, as after `conj()`,
/// or it is zeros without any memory, as the gradient of `sgn()` is.
inline bool is_lazy(const at::Tensor& tensor) {
  return tensor.defined() && (tensor.is_neg() || tensor._is_zerotensor());
}

/// True if no mode, tracer or transform is watching this thread's operators.
bool is_unobserved();

/// True if a CUDA graph is being captured on the tensor's device.
bool is_capturing(const at::Tensor& tensor);

/// Makes an object this thread's current one of its type, for as long as the scope lives. It lets a
/// wrapper reach code that runs far below it, through hooks and a user's `forward`.
template <typename Object>
class ThreadScope {
 public:
  explicit ThreadScope(Object* object) : outer_(std::exchange(current_, object)) {}
  ThreadScope(const ThreadScope&) = delete;
  ThreadScope& operator=(const ThreadScope&) = delete;
  ~ThreadScope() { current_ = outer_; }

  /// Returns null outside any scope.
  static Object* get() { return current_; }

 private:
  static inline thread_local Object* current_ = nullptr;
  Object* outer_;
};

}  // namespace torchqrnn::ops
