#include "ops/linear/quantized.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace torchqrnn::ops {

at::Tensor quantized_linear(const at::Tensor& input, const c10::IValue& packed) {
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("quantized::linear_dynamic", "");
  // Seven bits, as torch's own modules use: with eight, processors without VNNI overflow.
  torch::jit::Stack stack{input, packed, /*reduce_range=*/true};
  op.callBoxed(stack);
  return stack.front().toTensor();
}

}  // namespace torchqrnn::ops
