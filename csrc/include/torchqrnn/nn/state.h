#pragma once

#include <ATen/core/Tensor.h>

namespace torchqrnn {

/// All that a QRNN carries from one piece of a sequence to the next. Undefined stands for zeros.
struct QRNNState {
  /// (L, B, H); float32 when the model runs in half precision.
  at::Tensor cell = {};
  /// (L, B, n): each layer's last k − 1 inputs, oldest first, flattened and padded with zeros on
  /// the right to the largest (k − 1)·I of any layer.
  at::Tensor history = {};

  /// Applies `function` to each defined tensor.
  template <typename Function>
  QRNNState map(const Function& function) const {
    return {cell.defined() ? function(cell) : cell,
            history.defined() ? function(history) : history};
  }

  QRNNState detach() const {
    return map([](const at::Tensor& part) { return part.detach(); });
  }
};

}  // namespace torchqrnn
