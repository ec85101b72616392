#include "ops/quantized.h"

#include "ops/backend/backend.h"
#include "ops/common/dispatch.h"

namespace torchqrnn::ops {
namespace {

at::Tensor by_kernel(const QuantizedLinear& linear, const at::Tensor& input) {
  const at::Tensor weight = linear.weight.contiguous();
  const at::Tensor coefficients = linear.coefficients.contiguous();
  const at::Tensor tokens = input.reshape({-1, weight.size(1)}).contiguous();
  const at::Tensor output = allocate({tokens.size(0), weight.size(0)}, tokens);
  kernels::cpu::instruction_set().int8_gemm({.left = cpu_matrix(tokens),
                                             .right = cpu_matrix(weight),
                                             .output = cpu_matrix(output),
                                             .coefficients = coefficients.const_data_ptr<float>()});
  at::DimVector shape(input.sizes());
  shape.back() = weight.size(0);
  return output.view(shape);
}

/// The kernel's arithmetic in ATen's operators, for compilers and exports.
at::Tensor decomposed(const QuantizedLinear& linear, const at::Tensor& input) {
  using kernels::cpu::kLargestCode;
  const at::Tensor low = input.amin(-1, true).clamp_max(0);
  const at::Tensor high = input.amax(-1, true).clamp_min(0);
  const at::Tensor step =
      (high / kLargestCode - low / kLargestCode).clamp_min(std::numeric_limits<float>::min());
  const at::Tensor zero = (0.5 - low / step).floor();
  const at::Tensor codes = (input / step + (zero + 0.5)).floor().clamp_max(kLargestCode);
  return at::linear(codes - zero, linear.weight.to(at::kFloat)) * linear.coefficients[0] * step +
         linear.coefficients[2];
}

at::Tensor int8_linear(const at::Tensor& input, const at::Tensor& weight,
                       const at::Tensor& coefficients) {
  const QuantizedLinear linear{weight, coefficients};
  const at::Tensor stand_in = linear.checked_stand_in();
  check_quantized_input(input);
  check_matches_weight("input", input, stand_in);
  TORCH_CHECK(input.dim() > 0 && input.sym_size(-1) == weight.sym_size(1), "input must have ",
              weight.sym_size(1), " features, got shape ", input.sym_sizes());
  return linear(input);
}

}  // namespace

at::Tensor QuantizedLinear::checked_stand_in() const {
  TORCH_CHECK(weight.defined() && weight.dim() == 2 && weight.sym_numel() > 0,
              "an int8 weight must be a matrix that is not empty");
  check_dtype("an int8 weight", weight, at::kChar);
  check_tensor("the coefficients of an int8 weight", coefficients, {3, weight.sym_size(0)},
               at::kFloat, weight);
  return coefficients.as_strided_symint(weight.sym_sizes(), {0, 0});
}

at::Tensor QuantizedLinear::operator()(const at::Tensor& input) const {
  if (packed_by_torch == nullptr) {
    return has_kernel() && holds_its_values(input) ? by_kernel(*this, input.detach())
                                                   : decomposed(*this, input.detach());
  }
  // It is looked up only now, since torch may be built without it.
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("quantized::linear_dynamic", "");
  torch::jit::Stack stack{input, *packed_by_torch, /*reduce_range=*/true};
  op.callBoxed(stack);
  return stack.front().toTensor();
}

void check_quantized_input(const at::Tensor& input) {
  TORCH_CHECK(input.is_cpu() && input.scalar_type() == at::kFloat && !is_autocast(input),
              "input must be float32 on the CPU for a quantized layer, without autocast, got ",
              dtype_name(input.scalar_type()), " on ", input.device());
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "_int8_linear", TORCH_FN(int8_linear));
}

}  // namespace torchqrnn::ops
