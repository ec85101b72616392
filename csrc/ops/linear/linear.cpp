#include "ops/linear/linear.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>

#include "ops/common/dispatch.h"

namespace torchqrnn::ops {

at::Tensor decomposed_linear(const at::Tensor& input, const at::Tensor& weight,
                             const OptionalTensor& bias) {
  check_linear(input, weight, bias);
  if (!input.is_cuda() || input.element_size() > 2) {
    return at::linear(input, weight, bias);
  }
  // The weight's gradient sums over the rows.
  const at::Tensor rows = as_rows(input);
  const c10::SymInt count = rows.sym_size(0);
  const c10::SymInt padding = (count + (kSplitBlock - 1)) / kSplitBlock * kSplitBlock - count;
  c10::SymDimVector shape(input.sym_sizes().begin(), input.sym_sizes().end());
  shape.back() = weight.sym_size(0);
  return at::linear(at::constant_pad_nd_symint(rows, {0, 0, 0, padding}), weight, bias)
      .narrow_symint(0, 0, count)
      .reshape_symint(shape);
}

at::Tensor quantized_linear(const at::Tensor& input, const c10::IValue& packed) {
  // Looked up only now, since torch may be built without it.
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("quantized::linear_dynamic", "");
  // Seven bits, as torch's own modules use: with eight, processors without VNNI overflow.
  torch::jit::Stack stack{input, packed, /*reduce_range=*/true};
  op.callBoxed(stack);
  return stack.front().toTensor();
}

void check_linear(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias) {
  TORCH_CHECK(input.dim() >= 2 && weight.dim() == 2,
              "input must have 2 dimensions or more and weight 2, got ", input.dim(), " and ",
              weight.dim());
  check_floating("input", input);
  check_tensor("weight", weight, {weight.sym_size(0), input.sym_size(-1)}, input.scalar_type(),
               input);
  if (is_given(bias)) {
    check_tensor("bias", *bias, {weight.sym_size(0)}, input.scalar_type(), input);
  }
}

at::Tensor allocate_linear(const at::Tensor& input, const at::Tensor& weight,
                           const OptionalTensor& bias) {
  check_linear(input, weight, bias);
  c10::SymDimVector shape(input.sym_sizes().begin(), input.sym_sizes().end());
  shape.back() = weight.sym_size(0);
  return at::empty_symint(shape, input.options());
}

at::Tensor own_linear(const at::Tensor& input, const at::Tensor& weight,
                      const OptionalTensor& bias) {
  static const auto op = find_operator<decltype(own_linear)>("torchqrnn::_linear");
  return op.call(input, weight, bias);
}

at::Tensor linear_map(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                      Precision precision) {
  const at::ScalarType dtype = product_type(input);
  const bool own = input.is_cuda() ? c10::elementSize(dtype) == 2 || precision == Precision::OfLstm
                                   : input.is_cpu() && dtype == at::kFloat;
  // On strided input, at::linear would add the bias in a pass of its own.
  return own ? own_linear(input.to(dtype), weight.to(dtype), cast_if_given(bias, dtype))
             : at::linear(input.contiguous(), weight, bias);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  library.impl("_linear", c10::DispatchKey::Meta, TORCH_FN(allocate_linear));
  library.impl("_linear", c10::DispatchKey::FuncTorchBatchedDecomposition,
               TORCH_FN(decomposed_linear));
}

}  // namespace torchqrnn::ops
