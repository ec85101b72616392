#include "ops/window/window.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>

#include "ops/common/dispatch.h"
#include "ops/sequence/lengths.h"
#include "ops/window/backend.h"

namespace torchqrnn::ops {

void check_window(const at::Tensor& input, const OptionalTensor& history,
                  const OptionalTensor& lengths, std::int64_t width, bool batch_first) {
  check_sequence("input", input);
  check_positive("window", width);
  TORCH_CHECK_VALUE(width <= std::numeric_limits<int>::max(), "window is too large, got ", width);
  check_kernel_lengths(lengths, input, batch_first);
  if (is_given(history)) {
    check_tensor("history", *history,
                 {width - 1, input.sym_size(batch_dim(batch_first)), input.sym_size(2)},
                 input.scalar_type(), input);
  }
}

at::Tensor window(const at::Tensor& input, const OptionalTensor& history,
                  const OptionalTensor& lengths, std::int64_t width, bool reverse,
                  bool batch_first) {
  static const auto op = find_operator<decltype(window)>("torchqrnn::window");
  return op.call(input, history, lengths, width, reverse, batch_first);
}

std::tuple<at::Tensor, at::Tensor> window_backward(const at::Tensor& grad,
                                                   const OptionalTensor& lengths,
                                                   std::int64_t width, bool reverse,
                                                   bool batch_first, bool with_history) {
  static const auto op = find_operator<decltype(window_backward)>("torchqrnn::_window_backward");
  return op.call(grad, lengths, width, reverse, batch_first, with_history);
}

at::Tensor decomposed_window(const at::Tensor& input, const OptionalTensor& history,
                             const OptionalTensor& lengths, std::int64_t width, bool reverse,
                             bool batch_first) {
  check_window(input, history, lengths, width, batch_first);
  const at::Tensor x = transpose_if(batch_first, input);
  const c10::SymInt steps = x.sym_size(0);
  const at::Tensor earlier =
      is_given(history) ? *history : x.new_zeros_symint({width - 1, x.sym_size(1), x.sym_size(2)});
  const at::Tensor table = at::cat({earlier, x});
  const at::Tensor t = at::arange(steps, x.options().dtype(at::kLong)).unsqueeze(1);
  std::vector<at::Tensor> shifted{x};
  for (std::int64_t back = 1; back < width; ++back) {
    at::Tensor rows = t + (width - 1 + (reverse ? back : -back));
    if (reverse) {
      const at::Tensor overshoot = t + back - sequence_ends(x, lengths);
      rows = at::where(overshoot < 0, rows, -overshoot + (width - 2));
    }
    shifted.push_back(gather_steps(table, rows));
  }
  return transpose_if(batch_first, zero_padding(at::cat(shifted, 2), lengths)).contiguous();
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  const std::string signature =
      "(Tensor input, Tensor? history, Tensor? lengths, int width, bool reverse=False, "
      "bool batch_first=False) -> Tensor";
  define(library, ("window" + signature).c_str());
  library.impl("window", c10::DispatchKey::FuncTorchBatchedDecomposition,
               TORCH_FN(decomposed_window));
  define_composite(library, ("_decomposed_window" + signature).c_str(),
                   TORCH_FN(decomposed_window));
  define(
      library,
      "_window_backward(Tensor grad, Tensor? lengths, int width, bool reverse, bool batch_first, "
      "bool with_history) -> (Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(torchqrnn, Meta, library) {
  register_window<nullptr>(library);
}

}  // namespace torchqrnn::ops
