#include "ops/window/window.h"

#include "kernels/cpu/kernels.h"
#include "ops/common/dispatch.h"
#include "ops/sequence/history.h"
#include "ops/sequence/lengths.h"
#include "ops/sequence/strided.h"

namespace torchqrnn::ops {
namespace {

at::Tensor public_window(const at::Tensor& input, const OptionalTensor& history,
                         const OptionalTensor& lengths, std::int64_t width, bool reverse,
                         bool batch_first) {
  if (is_given(lengths)) {
    inspected_lengths(*lengths, input, batch_first, "lengths");
  }
  return window({.lengths = lengths, .batch_first = batch_first, .reverse = reverse}, input,
                history, width);
}

at::Tensor window_kernel(const SequenceLayout& layout, const at::Tensor& input,
                         const OptionalTensor& history, std::int64_t width) {
  check_history(layout, input, history, width);
  at::Tensor windows =
      input.new_empty_symint({input.sym_size(0), input.sym_size(1), input.sym_size(2) * width});
  launch_window(layout, {input, history.value_or(at::Tensor()), windows}, width, false);
  return windows;
}

std::tuple<at::Tensor, at::Tensor> window_backward_kernel(const SequenceLayout& layout,
                                                          const at::Tensor& grad, bool with_history,
                                                          std::int64_t width) {
  check_history(layout, grad, std::nullopt, width);
  TORCH_CHECK(grad.sym_size(2) % width == 0, "grad must have a multiple of ", width,
              " features, got ", grad.sym_size(2));
  const c10::SymInt features = grad.sym_size(2) / width;
  at::Tensor input = grad.new_empty_symint({grad.sym_size(0), grad.sym_size(1), features});
  at::Tensor history =
      grad.new_empty_symint({with_history ? width - 1 : 0, layout.sequences(grad), features});
  launch_window(layout, {input, history, grad}, width, true);
  return {std::move(input), std::move(history)};
}

}  // namespace

void launch_window(const SequenceLayout& layout, const WindowTensors& tensors, std::int64_t width,
                   bool backward) {
  const at::Tensor& input = tensors.input;
  if (input.is_meta()) {
    return;
  }
  const KernelLayout steps(layout, input);
  const kernels::WindowArgs args{steps.sequences,
                                 width,
                                 strided(input, layout),
                                 strided(tensors.history, {}),
                                 strided(tensors.windows, layout),
                                 tensors.accumulates ? 1 : 0};
  if (args.channels() > 0) {
    input.is_cuda() ? window_on_cuda(args, backward, input)
                    : kernels::cpu::window(args, element_of(input), backward);
  }
}

at::Tensor taps_of(const SequenceLayout& layout, const at::Tensor& input,
                   const OptionalTensor& history, std::int64_t width) {
  // Padding may hold NaN, which must not reach the weight's gradient.
  if (width == 1 && !layout.has_padding()) {
    return input;
  }
  return window(layout, input, cast_if_given(history, input.scalar_type()), width);
}

at::Tensor window(const SequenceLayout& layout, const at::Tensor& input,
                  const OptionalTensor& history, std::int64_t width) {
  using Operator = WithLayout<window>;
  static const auto op = find_operator<Operator::Signature>("torchqrnn::_sequence_window");
  return Operator::call(op, layout, input, history, width);
}

std::tuple<at::Tensor, at::Tensor> window_backward(const SequenceLayout& layout,
                                                   const at::Tensor& grad, bool with_history,
                                                   std::int64_t width) {
  using Operator = WithLayout<window_backward>;
  static const auto op = find_operator<Operator::Signature>("torchqrnn::_sequence_window_backward");
  return Operator::call(op, layout, grad, with_history, width);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "window", TORCH_FN(public_window));
  library.impl("_sequence_window", c10::DispatchKey::FuncTorchBatchedDecomposition,
               TORCH_FN(WithLayout<decomposed_window>::kernel));
  implement_composite(library, "_decomposed_sequence_window",
                      TORCH_FN(WithLayout<decomposed_window>::kernel));
  implement_kernel(library, "_sequence_window", TORCH_FN(WithLayout<window_kernel>::kernel));
  implement_kernel(library, "_sequence_window_backward",
                   TORCH_FN(WithLayout<window_backward_kernel>::kernel));
}

}  // namespace torchqrnn::ops
