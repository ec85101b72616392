// Products through cuBLASLt. ATen can only choose TF32 through a global flag.
#pragma once

#include "ops/linear/linear.h"

namespace torchqrnn::ops::cuda {

bool uses_tf32(Precision precision);

/// The output's rows are contiguous. It has the operands' dtype, or without a bias float32. The
/// bias is aligned to 16 bytes, and the caller has set the device.
void multiply(const Product& product, const at::Tensor& output);

}  // namespace torchqrnn::ops::cuda
