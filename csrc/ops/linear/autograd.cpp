// The backward of `_linear` is two more of it, so it keeps the same precision.
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "ops/common/modes.h"
#include "ops/linear/linear.h"

namespace torchqrnn::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct LinearFunction : torch::autograd::Function<LinearFunction> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const OptionalTensor& bias) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->save_for_backward({weight.requires_grad() ? input : at::Tensor(),
                                input.requires_grad() ? weight : at::Tensor()});
    context->saved_data["has_bias"] = is_given(bias);
    return own_linear(input, weight, bias);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor rows = as_rows(grads[0]);
    variable_list results(3);
    if (context->needs_input_grad(0)) {
      results[0] = own_linear(grads[0], saved[1].t(), std::nullopt);
    }
    if (context->needs_input_grad(1)) {
      results[1] = own_linear(rows.t(), as_rows(saved[0]).t(), std::nullopt);
    }
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      results[2] = rows.sum(0);
    }
    return results;
  }
};

at::Tensor autograd_linear(const at::Tensor& input, const at::Tensor& weight,
                           const OptionalTensor& bias) {
  if (is_transformed({input, weight, bias})) {
    return decomposed_linear(input, weight, bias);
  }
  if (needs_grad({input, weight, bias})) {
    return LinearFunction::apply(input, weight, bias);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return own_linear(input, weight, bias);
}

}  // namespace

TORCH_LIBRARY_IMPL(torchqrnn, Autograd, library) {
  library.impl("_linear", TORCH_FN(autograd_linear));
}

}  // namespace torchqrnn::ops
