#pragma once

#include "ops/linear/linear.h"

namespace torchqrnn::ops::cpu {

/// The output's rows are contiguous, and it has the operands' dtype.
void multiply(const Product& product, at::Tensor output);

}  // namespace torchqrnn::ops::cpu
