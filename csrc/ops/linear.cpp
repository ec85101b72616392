#include "ops/linear.h"

#include <ATen/autocast_mode.h>

namespace torchqrnn::ops {
namespace {

/// This avoids `flatten`, for which `is_grads_batched` has no rule.
at::Tensor as_rows(const at::Tensor& tensor) {
  const c10::SymIntArrayRef shape = tensor.sym_sizes();
  return tensor.reshape_symint(
      {c10::multiply_integers(shape.begin(), shape.end() - 1), shape.back()});
}

/// Checks the arguments, and returns the shape of the result.
c10::SymDimVector checked_result_shape(const at::Tensor& input, const at::Tensor& weight,
                                       const OptionalTensor& bias) {
  TORCH_CHECK(input.dim() >= 2 && weight.dim() == 2,
              "input must have 2 dimensions or more and weight 2, got ", input.dim(), " and ",
              weight.dim());
  check_floating("input", input);
  check_tensor("weight", weight, {weight.sym_size(0), input.sym_size(-1)}, input.scalar_type(),
               input);
  if (is_given(bias)) {
    check_tensor("bias", *bias, {weight.sym_size(0)}, input.scalar_type(), input);
  }
  c10::SymDimVector shape(input.sym_sizes().begin(), input.sym_sizes().end());
  shape.back() = weight.sym_size(0);
  return shape;
}

at::Tensor call_linear(const at::Tensor& input, const at::Tensor& weight,
                       const OptionalTensor& bias) {
  static const auto op = find_operator<decltype(call_linear)>("torchqrnn::_linear");
  return op.call(input, weight, bias);
}

at::Tensor linear_kernel(const at::Tensor& input, const at::Tensor& weight,
                         const OptionalTensor& bias) {
  at::Tensor output = at::empty_symint(checked_result_shape(input, weight, bias), input.options());
  if (input.is_meta()) {
    return output;
  }
  if (output.numel() == 0 || input.size(-1) == 0) {
    return is_given(bias) ? output.copy_(*bias) : output.zero_();
  }
  const c10::DeviceGuard guard(input.device());
  const Backend& backend = backend_of(input);
  const bool tf32 = input.scalar_type() == at::kFloat && backend.uses_tf32(Precision::OfLstm);
  const at::Tensor rows = as_rows(input);
  // The fastest TF32 kernels want both operands contiguous along the sum. The weight is small
  // enough to copy once there are many more rows than it has.
  const bool copy_weight = tf32 && rows.stride(1) == 1 && rows.size(0) >= 8 * weight.size(0);
  backend.gemm(
      {rows, copy_weight ? weight.contiguous() : weight, bias.value_or(at::Tensor()), tf32},
      as_rows(output));
  return output;
}

/// Computes the same by ATen's operators, for transforms.
at::Tensor decomposed_linear(const at::Tensor& input, const at::Tensor& weight,
                             const OptionalTensor& bias) {
  const c10::SymDimVector shape = checked_result_shape(input, weight, bias);
  if (!input.is_cuda() || input.element_size() > 2) {
    return at::linear(input, weight, bias);
  }
  // The weight's gradient sums over the rows. Padding them to whole blocks keeps split-K right.
  const at::Tensor rows = as_rows(input);
  const c10::SymInt count = rows.sym_size(0);
  const c10::SymInt padding = (count + (kSplitKBlock - 1)) / kSplitKBlock * kSplitKBlock - count;
  return at::linear(at::constant_pad_nd_symint(rows, {0, 0, 0, padding}), weight, bias)
      .narrow_symint(0, 0, count)
      .reshape_symint(shape);
}

/// Its backward is two more calls of `_linear`, and so has the same precision.
struct LinearFunction : torch::autograd::Function<LinearFunction> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const OptionalTensor& bias) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->save_for_backward({weight.requires_grad() ? input : at::Tensor(),
                                input.requires_grad() ? weight : at::Tensor()});
    context->saved_data["has_bias"] = is_given(bias);
    return call_linear(input, weight, bias);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor rows = as_rows(grads[0]);
    variable_list results(3);
    if (context->needs_input_grad(0)) {
      results[0] = call_linear(grads[0], saved[1].t(), std::nullopt);
    }
    if (context->needs_input_grad(1)) {
      results[1] = call_linear(rows.t(), as_rows(saved[0]).t(), std::nullopt);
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
  return call_linear(input, weight, bias);
}

/// As for ATen's `linear`, a weight is cast once for all the calls of an autocast region.
at::Tensor linear_under_autocast(const at::Tensor& input, const at::Tensor& weight,
                                 const OptionalTensor& bias) {
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::DispatchKey::AutocastCUDA);
  const auto cast = [](const auto& operand) {
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(at::kCUDA), operand);
  };
  return call_linear(cast(input), cast(weight), cast(bias));
}

}  // namespace

at::Tensor linear_map(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                      Precision precision) {
  const at::ScalarType dtype = gemm_type(input);
  const bool differs = input.is_cuda()
                           ? c10::elementSize(dtype) == 2 || precision == Precision::OfLstm
                           : input.is_cpu() && dtype == at::kFloat;
  // On strided input, at::linear would add the bias in a pass of its own.
  return differs ? call_linear(input, weight, bias) : at::linear(input.contiguous(), weight, bias);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_kernel(library, "_linear", TORCH_FN(linear_kernel));
  library.impl("_linear", c10::DispatchKey::Autograd, TORCH_FN(autograd_linear));
  library.impl("_linear", c10::DispatchKey::AutocastCUDA, TORCH_FN(linear_under_autocast));
  library.impl("_linear", c10::DispatchKey::FuncTorchBatchedDecomposition,
               TORCH_FN(decomposed_linear));
}

}  // namespace torchqrnn::ops
