// Linear maps with quantized weights, for inference on the CPU.
#pragma once

#include "ops/common/modes.h"

namespace torchqrnn::ops {

/// True if a kernel may read the tensor's memory without going through the dispatcher.
inline bool holds_its_values(const at::Tensor& tensor) {
  return is_concrete(tensor) && !is_lazy(tensor);
}

/// A weight and its bias, in one of two forms. kernels/cpu/int8_gemm.cpp explains ours.
struct QuantizedLinear {
  at::Tensor weight{};        ///< int8, (rows, columns).
  at::Tensor coefficients{};  ///< float32, (3, rows): each row's scale, sum of weights, and bias.

  /// In place of those two, what one of torch's dynamically quantized Linears holds. That is for
  /// float16 weights, and for the models that older versions pickled or scripted.
  const c10::IValue* packed_by_torch = nullptr;

  bool defined() const { return weight.defined() || packed_by_torch != nullptr; }

  /// Checks the two tensors. Returns a float32 view with the weight's shape and meaningless values,
  /// which stands in for the weight wherever the engine checks shapes, dtypes and devices.
  at::Tensor checked_stand_in() const;

  bool has_kernel() const {
    return weight.defined() && holds_its_values(weight) && holds_its_values(coefficients);
  }

  /// The result has no gradient.
  at::Tensor operator()(const at::Tensor& input) const;
};

void check_quantized_input(const at::Tensor& input);

}  // namespace torchqrnn::ops
