// A layer's linear map, and `_linear`: a product as the kernels do it, in nn.LSTM's precision.
#pragma once

#include <ATen/core/ivalue.h>

#include "ops/common/checks.h"

namespace torchqrnn::ops {

/// Whose TF32 switch a float32 product on CUDA follows.
enum class Precision : std::uint8_t { OfLinear, OfLstm };

/// Some of cuBLASLt's split-K kernels drop the end of a sum, but never of whole blocks of this
/// size.
inline constexpr std::int64_t kSplitBlock = 64;

/// left · rightᵀ + bias, for matrices of one dtype.
struct Product {
  at::Tensor left;
  at::Tensor right;
  at::Tensor bias{};  ///< Optional.
  bool tf32 = false;
  bool accumulates = false;  ///< Adds to what the output holds.
};

at::Tensor linear_map(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                      Precision precision);

/// Calls the operator.
at::Tensor own_linear(const at::Tensor& input, const at::Tensor& weight,
                      const OptionalTensor& bias);

/// By ATen's operators alone.
at::Tensor decomposed_linear(const at::Tensor& input, const at::Tensor& weight,
                             const OptionalTensor& bias);

/// `packed` is the weight and the bias of a dynamically quantized Linear.
at::Tensor quantized_linear(const at::Tensor& input, const c10::IValue& packed);

void check_linear(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias);

/// Checks the arguments and returns room for the result.
at::Tensor allocate_linear(const at::Tensor& input, const at::Tensor& weight,
                           const OptionalTensor& bias);

/// Not flatten, for which `is_grads_batched` has no rule.
inline at::Tensor as_rows(const at::Tensor& tensor) {
  if (tensor.dim() == 2) {
    return tensor;
  }
  const c10::SymIntArrayRef shape = tensor.sym_sizes();
  return tensor.reshape_symint(
      {c10::multiply_integers(shape.begin(), shape.end() - 1), shape.back()});
}

}  // namespace torchqrnn::ops
