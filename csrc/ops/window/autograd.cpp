// The window is linear, so it and its transpose are each other's backward.
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "ops/common/modes.h"
#include "ops/window/window.h"

namespace torchqrnn::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Of the window, `first` and `second` are the input and the history. Of its transpose, `first` is
/// the windows' gradient.
struct WindowFunction : torch::autograd::Function<WindowFunction> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* context, const at::Tensor& first,
                               const OptionalTensor& second, const SequenceLayout& layout,
                               std::int64_t width, bool with_history, bool transposes) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    variable_list saved;
    layout.append_to(saved);
    context->save_for_backward(std::move(saved));
    context->saved_data["width"] = width;
    context->saved_data["flags"] =
        std::vector<bool>{layout.batch_first, layout.reverse, with_history, transposes};
    if (!transposes) {
      return {window(layout, first, second, width)};
    }
    auto [input, history] = window_backward(layout, first, with_history, width);
    return {input, history};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const std::int64_t width = context->saved_data["width"].toInt();
    const auto [batch_first, reverse, with_history, transposes] =
        context->saved_data["flags"].to<std::array<bool, 4>>();
    const auto layout =
        SequenceLayout::from_end_of(context->get_saved_variables(), batch_first, reverse);
    variable_list results(6);
    if (transposes) {
      results[0] = window(layout, grads[0], with_history ? grads[1] : OptionalTensor(), width);
    } else {
      auto [input, history] = window_backward(layout, grads[0], with_history, width);
      results[0] = input;
      results[1] = with_history ? history : at::Tensor();
    }
    return results;
  }
};

at::Tensor autograd_window(const SequenceLayout& layout, const at::Tensor& input,
                           const OptionalTensor& history, std::int64_t width) {
  if (is_transformed({input, history})) {
    return decomposed_window(layout, input, history, width);
  }
  if (needs_grad({input, history})) {
    return WindowFunction::apply(input, history, layout, width, is_given(history), false)[0];
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return window(layout, input, history, width);
}

std::tuple<at::Tensor, at::Tensor> autograd_window_backward(const SequenceLayout& layout,
                                                            const at::Tensor& grad,
                                                            bool with_history, std::int64_t width) {
  if (const at::Tensor& tangent = grad._fw_grad(/*level=*/0); tangent.defined()) {
    // It is linear, so the tangents go the same way.
    auto [input, history] = window_backward(layout, grad._fw_primal(0), with_history, width);
    const auto [of_input, of_history] = window_backward(layout, tangent, with_history, width);
    return {at::_make_dual(input, of_input, 0), at::_make_dual(history, of_history, 0)};
  }
  if (needs_grad({grad})) {
    const variable_list results =
        WindowFunction::apply(grad, OptionalTensor(), layout, width, with_history, true);
    return {results[0], results[1]};
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return window_backward(layout, grad, with_history, width);
}

}  // namespace

TORCH_LIBRARY_IMPL(torchqrnn, Autograd, library) {
  library.impl("_sequence_window", TORCH_FN(WithLayout<autograd_window>::kernel));
  library.impl("_sequence_window_backward", TORCH_FN(WithLayout<autograd_window_backward>::kernel));
}

}  // namespace torchqrnn::ops
