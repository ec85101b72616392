// Products by torch's dynamic quantization, which is looked up when it is first used.
#pragma once

#include <ATen/core/ivalue.h>

namespace torchqrnn::ops {

/// `packed` is the weight and the bias of a dynamically quantized Linear.
at::Tensor quantized_linear(const at::Tensor& input, const c10::IValue& packed);

}  // namespace torchqrnn::ops
