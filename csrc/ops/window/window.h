// `window`: puts [x_t, x_{t−1}, …] side by side, with zeros for the padding.
#pragma once

#include <tuple>

#include "ops/common/checks.h"

namespace torchqrnn::ops {

/// `history` is (width − 1, B, I), oldest step first, and stands before the first step.
at::Tensor window(const at::Tensor& input, const OptionalTensor& history,
                  const OptionalTensor& lengths, std::int64_t width, bool reverse,
                  bool batch_first);

/// The gradients of the input and of the history, which is empty unless asked for.
std::tuple<at::Tensor, at::Tensor> window_backward(const at::Tensor& grad,
                                                   const OptionalTensor& lengths,
                                                   std::int64_t width, bool reverse,
                                                   bool batch_first, bool with_history);

/// The same result from ATen operators, for torch.func and ONNX.
at::Tensor decomposed_window(const at::Tensor& input, const OptionalTensor& history,
                             const OptionalTensor& lengths, std::int64_t width, bool reverse,
                             bool batch_first);

void check_window(const at::Tensor& input, const OptionalTensor& history,
                  const OptionalTensor& lengths, std::int64_t width, bool batch_first);

}  // namespace torchqrnn::ops
