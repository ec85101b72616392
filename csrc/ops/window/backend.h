// What every back end's window does around its kernel: check, allocate and describe the tensors.
#pragma once

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "ops/sequence/strided.h"
#include "ops/window/window.h"

namespace torchqrnn::ops {

/// `like` gives the device and the dtype. The Meta back end has no kernel.
using WindowKernel = void (*)(const WindowArgs& args, bool backward, const at::Tensor& like);

struct WindowTensors {
  at::Tensor input;
  at::Tensor history;
  at::Tensor windows;
};

inline void launch_window_kernel(WindowKernel kernel, const WindowTensors& tensors,
                                 const OptionalTensor& lengths, std::int64_t width, bool reverse,
                                 bool batch_first, bool backward) {
  if (kernel == nullptr) {
    return;
  }
  const at::Tensor dense_lengths = contiguous_if_given(lengths);
  const WindowArgs args{
      sequences(tensors.input, tensors.input.size(2), dense_lengths, batch_first, reverse), width,
      strided(tensors.input, batch_first, reverse), strided(tensors.history, false, false),
      strided(tensors.windows, batch_first, reverse)};
  if (args.channels() > 0) {
    kernel(args, backward, tensors.input);
  }
}

template <WindowKernel Kernel>
at::Tensor backend_window(const at::Tensor& input, const OptionalTensor& history,
                          const OptionalTensor& lengths, std::int64_t width, bool reverse,
                          bool batch_first) {
  check_window(input, history, lengths, width, batch_first);
  at::Tensor windows = at::empty_symint(
      {input.sym_size(0), input.sym_size(1), input.sym_size(2) * width}, input.options());
  launch_window_kernel(Kernel, {input, history.value_or(at::Tensor()), windows}, lengths, width,
                       reverse, batch_first, false);
  return windows;
}

template <WindowKernel Kernel>
std::tuple<at::Tensor, at::Tensor> backend_window_backward(const at::Tensor& grad,
                                                           const OptionalTensor& lengths,
                                                           std::int64_t width, bool reverse,
                                                           bool batch_first, bool with_history) {
  check_window(grad, std::nullopt, lengths, width, batch_first);
  TORCH_CHECK(grad.sym_size(2) % width == 0, "grad must have a multiple of ", width,
              " features, got ", grad.sym_size(2));
  const c10::SymInt features = grad.sym_size(2) / width;
  at::Tensor input =
      at::empty_symint({grad.sym_size(0), grad.sym_size(1), features}, grad.options());
  at::Tensor history = at::empty_symint(
      {with_history ? width - 1 : 0, grad.sym_size(batch_dim(batch_first)), features},
      grad.options());
  launch_window_kernel(Kernel, {input, history, grad}, lengths, width, reverse, batch_first, true);
  return {std::move(input), std::move(history)};
}

template <WindowKernel Kernel>
void register_window(torch::Library& library) {
  library.impl("window", TORCH_FN(backend_window<Kernel>));
  library.impl("_window_backward", TORCH_FN(backend_window_backward<Kernel>));
}

}  // namespace torchqrnn::ops
