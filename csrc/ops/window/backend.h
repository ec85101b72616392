// What every back end's window does around its kernel: check, allocate and describe the tensors.
#pragma once

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "kernels/args.h"
#include "ops/sequence/history.h"
#include "ops/sequence/strided.h"
#include "ops/window/window.h"

namespace torchqrnn::ops {

/// `like` gives the device and the dtype. The Meta back end has no kernel.
using WindowKernel = void (*)(const kernels::WindowArgs& args, bool backward,
                              const at::Tensor& like);

void window_on_cpu(const kernels::WindowArgs& args, bool backward, const at::Tensor& like);
void window_on_cuda(const kernels::WindowArgs& args, bool backward, const at::Tensor& like);

struct WindowTensors {
  at::Tensor input;
  at::Tensor history;
  at::Tensor windows;
  bool accumulates = false;  ///< Backward adds to the input.
};

inline void launch_window_kernel(WindowKernel kernel, const SequenceLayout& layout,
                                 const WindowTensors& tensors, std::int64_t width, bool backward) {
  if (kernel == nullptr) {
    return;
  }
  const KernelLayout steps(layout, tensors.input);
  const kernels::WindowArgs args{steps.sequences,
                                 width,
                                 strided(tensors.input, layout),
                                 strided(tensors.history, {}),
                                 strided(tensors.windows, layout),
                                 tensors.accumulates ? 1 : 0};
  if (args.channels() > 0) {
    kernel(args, backward, tensors.input);
  }
}

template <WindowKernel Kernel>
struct WindowBackend {
  static at::Tensor forward(const SequenceLayout& layout, const at::Tensor& input,
                            const OptionalTensor& history, std::int64_t width) {
    check_history(layout, input, history, width);
    at::Tensor windows = at::empty_symint(
        {input.sym_size(0), input.sym_size(1), input.sym_size(2) * width}, input.options());
    launch_window_kernel(Kernel, layout, {input, history.value_or(at::Tensor()), windows}, width,
                         false);
    return windows;
  }

  static std::tuple<at::Tensor, at::Tensor> backward(const SequenceLayout& layout,
                                                     const at::Tensor& grad, bool with_history,
                                                     std::int64_t width) {
    check_history(layout, grad, std::nullopt, width);
    TORCH_CHECK(grad.sym_size(2) % width == 0, "grad must have a multiple of ", width,
                " features, got ", grad.sym_size(2));
    const c10::SymInt features = grad.sym_size(2) / width;
    at::Tensor input =
        at::empty_symint({grad.sym_size(0), grad.sym_size(1), features}, grad.options());
    at::Tensor history = at::empty_symint(
        {with_history ? width - 1 : 0, layout.sequences(grad), features}, grad.options());
    launch_window_kernel(Kernel, layout, {input, history, grad}, width, true);
    return {std::move(input), std::move(history)};
  }

  static void implement(torch::Library& library) {
    library.impl("_sequence_window", TORCH_FN(WithLayout<forward>::kernel));
    library.impl("_sequence_window_backward", TORCH_FN(WithLayout<backward>::kernel));
  }
};

}  // namespace torchqrnn::ops
