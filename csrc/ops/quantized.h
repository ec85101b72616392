// Linear maps with quantized weights, for inference on the CPU.
#pragma once

#include "ops/common/modes.h"

namespace torchqrnn::ops {

/// A weight and its bias, in one of two forms. kernels/cpu/int8_gemm.cpp explains ours.
struct QuantizedLinear {
  at::Tensor weight{};        ///< int8, (rows, columns).
  at::Tensor coefficients{};  ///< float32, (3, rows): each row's scale, sum of weights, and bias.

  /// In place of those two, what one of torch's dynamically quantized Linears holds. That is for
  /// float16 weights, and for the models that older versions pickled or scripted.
  const c10::IValue* packed_by_torch = nullptr;

  bool defined() const { return weight.defined() || packed_by_torch != nullptr; }

  /// Checks the two tensors, and returns a float32 one that only has the weight's shape.
  at::Tensor checked_stand_in() const;

  /// True if our kernel can read the weight: no compiler or transform is looking at it.
  bool has_kernel() const {
    return weight.defined() && is_concrete(weight) && is_concrete(coefficients);
  }

  /// The result has no gradient.
  at::Tensor operator()(const at::Tensor& input) const;
};

void check_quantized_input(const at::Tensor& input);

}  // namespace torchqrnn::ops
