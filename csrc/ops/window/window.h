// `_sequence_window`: puts the taps [x_t, x_{t−1}, …] side by side. A tap is zero where it would
// reach into padding or across a reset.
#pragma once

#include <tuple>

#include "kernels/args.h"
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

/// What a linear map is applied to: the window, or the input itself where that will do.
at::Tensor taps_of(const SequenceLayout& layout, const at::Tensor& input,
                   const OptionalTensor& history, std::int64_t width);

struct WindowTensors {
  at::Tensor input;
  at::Tensor history;
  at::Tensor windows;
  bool accumulates = false;  ///< Backward adds to the input.
};

/// The kernel alone, on checked tensors.
void launch_window(const SequenceLayout& layout, const WindowTensors& tensors, std::int64_t width,
                   bool backward);
void window_on_cuda(const kernels::WindowArgs& args, bool backward, const at::Tensor& like);

}  // namespace torchqrnn::ops
