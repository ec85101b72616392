// The float32 product through oneDNN, as nn.LSTM does it. On AMD processors the BLAS behind
// nn.Linear is far slower. On other architectures it is left to that BLAS.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <torch/library.h>

#include "ops/linear/linear.h"

namespace torchqrnn::ops::cpu {
namespace {

/// oneDNN generates code for each new shape, which only a large product repays.
constexpr double kMultiplicationsWorthOneDnn = 1 << 24;

/// It also needs a contiguous weight, and transposing one takes as long as this many rows do.
constexpr std::int64_t kRowsWorthTransposing = 1024;

#ifdef TORCHQRNN_X86
constexpr bool kIsX86 = true;
#else
constexpr bool kIsX86 = false;
#endif

const std::optional<c10::OperatorHandle>& onednn_linear() {
  static const auto op = c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
  return op;
}

at::Tensor linear_kernel(const at::Tensor& input, const at::Tensor& weight,
                         const OptionalTensor& bias) {
  check_linear(input, weight, bias);
  const double multiplications =
      static_cast<double>(input.numel()) * static_cast<double>(weight.size(0));
  if (kIsX86 && input.scalar_type() == at::kFloat &&
      multiplications >= kMultiplicationsWorthOneDnn && input.is_contiguous() &&
      (weight.is_contiguous() || input.numel() >= kRowsWorthTransposing * input.size(-1)) &&
      at::globalContext().userEnabledMkldnn() && onednn_linear().has_value()) {
    torch::jit::Stack stack{input,
                            weight.contiguous(),
                            is_given(bias) ? c10::IValue(bias->contiguous()) : c10::IValue(),
                            "none",
                            c10::List<std::optional<at::Scalar>>(),
                            ""};
    onednn_linear()->callBoxed(stack);
    return stack.front().toTensor();
  }
  at::Tensor output = allocate_linear(input, weight, bias);
  at::Tensor output_rows = as_rows(output);
  if (is_given(bias)) {
    at::addmm_out(output_rows, *bias, as_rows(input), weight.t());
  } else {
    at::mm_out(output_rows, as_rows(input), weight.t());
  }
  return output;
}

}  // namespace

TORCH_LIBRARY_IMPL(torchqrnn, CPU, library) {
  library.impl("_linear", TORCH_FN(linear_kernel));
}

}  // namespace torchqrnn::ops::cpu
