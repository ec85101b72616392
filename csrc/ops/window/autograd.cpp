// The window is linear, so it and its transpose are each other's backward.
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "ops/common/modes.h"
#include "ops/window/window.h"

namespace torchqrnn::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct WindowSettings {
  SequenceLayout layout;
  std::int64_t width;
  bool with_history;

  void save(AutogradContext* context) const {
    variable_list saved;
    layout.append_to(saved);
    context->save_for_backward(std::move(saved));
    context->saved_data["settings"] =
        std::make_tuple(layout.batch_first, layout.reverse, width, with_history);
  }

  static WindowSettings load(AutogradContext* context) {
    const auto& stored = context->saved_data["settings"].toTupleRef().elements();
    return {SequenceLayout::from_end_of(context->get_saved_variables(), stored[0].toBool(),
                                        stored[1].toBool()),
            stored[2].toInt(), stored[3].toBool()};
  }

  at::Tensor apply(const at::Tensor& input, const OptionalTensor& history) const {
    return window(layout, input, history, width);
  }

  variable_list transpose(const at::Tensor& grad) const {
    auto [input, history] = window_backward(layout, grad, with_history, width);
    return {input, history};
  }
};

struct WindowFunction : torch::autograd::Function<WindowFunction> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const OptionalTensor& history, const WindowSettings& settings) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    settings.save(context);
    return settings.apply(input, history);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const WindowSettings settings = WindowSettings::load(context);
    const variable_list results = settings.transpose(grads[0]);
    return {results[0], settings.with_history ? results[1] : at::Tensor(), at::Tensor()};
  }
};

struct WindowBackwardFunction : torch::autograd::Function<WindowBackwardFunction> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* context, const at::Tensor& grad,
                               const WindowSettings& settings) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    settings.save(context);
    return settings.transpose(grad);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const WindowSettings settings = WindowSettings::load(context);
    return {settings.apply(grads[0], settings.with_history ? grads[1] : OptionalTensor()),
            at::Tensor()};
  }
};

at::Tensor autograd_window(const SequenceLayout& layout, const at::Tensor& input,
                           const OptionalTensor& history, std::int64_t width) {
  if (is_transformed({input, history})) {
    return decomposed_window(layout, input, history, width);
  }
  if (needs_grad({input, history})) {
    return WindowFunction::apply(input, history, WindowSettings{layout, width, is_given(history)});
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return window(layout, input, history, width);
}

std::tuple<at::Tensor, at::Tensor> autograd_window_backward(const SequenceLayout& layout,
                                                            const at::Tensor& grad,
                                                            bool with_history, std::int64_t width) {
  if (needs_grad({grad}) || grad._fw_grad(/*level=*/0).defined()) {
    const variable_list results =
        WindowBackwardFunction::apply(grad, WindowSettings{layout, width, with_history});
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
