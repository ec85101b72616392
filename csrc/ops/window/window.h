// `_sequence_window`: puts the taps [x_t, x_{t−1}, …] side by side. A tap is zero where it would
// reach into padding or across a reset.
#pragma once

#include <tuple>

#include "ops/sequence/layout.h"

namespace torchqrnn::ops {

/// `history` is (width − 1, B, I), oldest step first, and stands before the first step.
at::Tensor window(const SequenceLayout& layout, const at::Tensor& input,
                  const OptionalTensor& history, std::int64_t width);

/// The gradients of the input and of the history, which is empty unless asked for.
std::tuple<at::Tensor, at::Tensor> window_backward(const SequenceLayout& layout,
                                                   const at::Tensor& grad, bool with_history,
                                                   std::int64_t width);

/// The same result from ATen operators, for torch.func and ONNX.
at::Tensor decomposed_window(const SequenceLayout& layout, const at::Tensor& input,
                             const OptionalTensor& history, std::int64_t width);

}  // namespace torchqrnn::ops
