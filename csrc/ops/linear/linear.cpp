#include "ops/linear/linear.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>

#include "ops/common/dispatch.h"

namespace torchqrnn::ops {
namespace {

at::Tensor decomposed_linear(const at::Tensor& input, const at::Tensor& weight,
                             const OptionalTensor& bias) {
  check_linear(input, weight, bias);
  return at::linear(input, weight, bias);
}

}  // namespace

void check_linear(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias) {
  TORCH_CHECK(input.dim() >= 2 && weight.dim() == 2,
              "input must have 2 dimensions or more and weight 2, got ", input.dim(), " and ",
              weight.dim());
  check_dtype("input", input, at::kFloat);
  check_tensor("weight", weight, {weight.sym_size(0), input.sym_size(-1)}, at::kFloat, input);
  if (is_given(bias)) {
    check_tensor("bias", *bias, {weight.sym_size(0)}, at::kFloat, input);
  }
}

at::Tensor allocate_linear(const at::Tensor& input, const at::Tensor& weight,
                           const OptionalTensor& bias) {
  check_linear(input, weight, bias);
  c10::SymDimVector shape(input.sym_sizes().begin(), input.sym_sizes().end());
  shape.back() = weight.sym_size(0);
  return at::empty_symint(shape, input.options());
}

at::Tensor float_linear(const at::Tensor& input, const at::Tensor& weight,
                        const OptionalTensor& bias) {
  static const auto op = find_operator<decltype(float_linear)>("torchqrnn::_linear");
  return op.call(input, weight, bias);
}

at::Tensor linear_map(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                      Precision precision) {
  const bool own = input.scalar_type() == at::kFloat && !is_autocast(input) &&
                   (input.is_cpu() || (input.is_cuda() && precision == Precision::OfLstm));
  // On strided input, at::linear would add the bias in a pass of its own.
  return own ? float_linear(input, weight, bias) : at::linear(input.contiguous(), weight, bias);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  library.impl("_linear", c10::DispatchKey::Meta, TORCH_FN(allocate_linear));
  library.impl("_linear", c10::DispatchKey::FuncTorchBatchedDecomposition,
               TORCH_FN(decomposed_linear));
}

}  // namespace torchqrnn::ops
