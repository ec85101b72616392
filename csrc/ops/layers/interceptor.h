// How a wrapper reaches the stack, through a module's hooks and its own `forward`.
#pragma once

#include <utility>

#include "ops/layers/stack.h"

namespace torchqrnn::ops {

/// While it lives, it gets this thread's calls of `stack`.
class Interceptor {
 public:
  Interceptor() : outer_(std::exchange(slot(), this)) {}
  Interceptor(const Interceptor&) = delete;
  Interceptor& operator=(const Interceptor&) = delete;
  virtual ~Interceptor() { slot() = outer_; }

  /// Stands in for `run_stack`.
  virtual std::vector<at::Tensor> run(const Batch& batch, Layers layers, const StackState& state,
                                      const StackOptions& options) = 0;

  /// Whether later layers may lie on other devices than the input.
  virtual bool spans_devices() const { return false; }

  /// Null without one.
  static Interceptor* current() { return slot(); }

 private:
  static Interceptor*& slot();

  Interceptor* outer_;
};

}  // namespace torchqrnn::ops
