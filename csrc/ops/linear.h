// Linear maps for the plain route and the composed path.
//
// ATen's `linear` chooses TF32 only by a global switch, and does not guard against cuBLASLt's
// split-K fault. So the `_linear` operator runs the back end's GEMM, in the precision of nn.LSTM.
#pragma once

#include "ops/backend/backend.h"

namespace torchqrnn::ops {

/// Calls `_linear` where it differs from ATen's `linear`, and otherwise that.
at::Tensor linear_map(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                      Precision precision);

}  // namespace torchqrnn::ops
