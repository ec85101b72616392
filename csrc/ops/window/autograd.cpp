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
  OptionalTensor lengths;
  std::int64_t width;
  bool reverse;
  bool batch_first;
  bool with_history;

  void save(AutogradContext* context) const {
    context->save_for_backward({lengths.value_or(at::Tensor())});
    context->saved_data["settings"] = std::make_tuple(width, reverse, batch_first, with_history);
  }

  static WindowSettings load(AutogradContext* context) {
    const auto& stored = context->saved_data["settings"].toTupleRef().elements();
    return {if_defined(context->get_saved_variables()[0]), stored[0].toInt(), stored[1].toBool(),
            stored[2].toBool(), stored[3].toBool()};
  }

  at::Tensor apply(const at::Tensor& input, const OptionalTensor& history) const {
    return window(input, history, lengths, width, reverse, batch_first);
  }

  variable_list transpose(const at::Tensor& grad) const {
    auto [input, history] =
        window_backward(grad, lengths, width, reverse, batch_first, with_history);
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

at::Tensor autograd_window(const at::Tensor& input, const OptionalTensor& history,
                           const OptionalTensor& lengths, std::int64_t width, bool reverse,
                           bool batch_first) {
  if (is_transformed({input, history})) {
    return decomposed_window(input, history, lengths, width, reverse, batch_first);
  }
  const WindowSettings settings{lengths, width, reverse, batch_first, is_given(history)};
  if (needs_grad({input, history})) {
    return WindowFunction::apply(input, history, settings);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return settings.apply(input, history);
}

std::tuple<at::Tensor, at::Tensor> autograd_window_backward(const at::Tensor& grad,
                                                            const OptionalTensor& lengths,
                                                            std::int64_t width, bool reverse,
                                                            bool batch_first, bool with_history) {
  if (needs_grad({grad}) || grad._fw_grad(/*level=*/0).defined()) {
    const variable_list results = WindowBackwardFunction::apply(
        grad, WindowSettings{lengths, width, reverse, batch_first, with_history});
    return {results[0], results[1]};
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return window_backward(grad, lengths, width, reverse, batch_first, with_history);
}

}  // namespace

TORCH_LIBRARY_IMPL(torchqrnn, Autograd, library) {
  library.impl("window", TORCH_FN(autograd_window));
  library.impl("_window_backward", TORCH_FN(autograd_window_backward));
}

}  // namespace torchqrnn::ops
