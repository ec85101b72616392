#include "ops/window/window.h"

#include "ops/common/dispatch.h"
#include "ops/window/backend.h"

namespace torchqrnn::ops {
namespace {

at::Tensor public_window(const at::Tensor& input, const OptionalTensor& history,
                         const OptionalTensor& lengths, std::int64_t width, bool reverse,
                         bool batch_first) {
  return window({.lengths = lengths, .batch_first = batch_first, .reverse = reverse}, input,
                history, width);
}

}  // namespace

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
}

TORCH_LIBRARY_IMPL(torchqrnn, Meta, library) {
  WindowBackend<nullptr>::implement(library);
}

}  // namespace torchqrnn::ops
