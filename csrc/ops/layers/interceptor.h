// How a wrapper reaches the stack, through a module's hooks and its own `forward`.
#pragma once

#include <utility>

#include "ops/layers/loop.h"

namespace torchqrnn::ops {

/// While it lives, it gets this thread's calls of `stack`.
class Interceptor {
 public:
  Interceptor() : outer_(std::exchange(current(), this)) {}
  Interceptor(const Interceptor&) = delete;
  Interceptor& operator=(const Interceptor&) = delete;
  virtual ~Interceptor() { current() = outer_; }

  /// Called before the checks. Returns whether later layers may lie on other devices.
  virtual bool begin() = 0;

  /// Stands in for `run_layers`.
  virtual Result run(const Batch& batch, Layers layers, const State& state,
                     const LoopOptions& options) = 0;

  /// Null without one.
  static Interceptor*& current();

 private:
  Interceptor* outer_;
};

}  // namespace torchqrnn::ops
