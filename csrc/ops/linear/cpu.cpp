// The product through the BLAS of nn.Linear. That is MKL on x86, which is far slower than oneDNN on
// AMD's processors, so there large float32 products go to oneDNN, as nn.LSTM's do.
#include "ops/linear/cpu.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <c10/util/env.h>
#include <torch/library.h>

#include <bit>

namespace torchqrnn::ops::cpu {
namespace {

constexpr std::int64_t kMultiplicationsWorthOneDnn = 1 << 24;
constexpr std::int64_t kFewestOneDnnRows = 32;
constexpr std::int64_t kMostOneDnnRows = 4096;

/// oneDNN needs a contiguous weight, and transposing one takes as long as this many rows do.
constexpr std::int64_t kRowsWorthTransposing = 1024;

bool prefers_onednn() {
#ifdef TORCHQRNN_X86
  return c10::utils::check_env("TORCHQRNN_ONEDNN").value_or(__builtin_cpu_is("amd") != 0);
#else
  return false;
#endif
}

/// oneDNN keeps megabytes of code for each shape that it meets, so it only gets powers of two.
std::int64_t next_onednn_rows(const Product& product, std::int64_t done) {
  const auto rows = static_cast<std::int64_t>(
      std::bit_floor<std::uint64_t>(std::min(product.left.size(0) - done, kMostOneDnnRows)));
  return rows >= kFewestOneDnnRows && rows * product.right.numel() >= kMultiplicationsWorthOneDnn
             ? rows
             : 0;
}

/// Returns how many of the first rows it has done.
std::int64_t multiply_by_onednn(const Product& product, const at::Tensor& output) {
  static const auto op = c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
  const auto& [left, right, bias, tf32, accumulates] = product;
  if (next_onednn_rows(product, 0) == 0 || left.scalar_type() != at::kFloat ||
      left.stride(1) != 1 || (right.stride(1) != 1 && left.size(0) < kRowsWorthTransposing) ||
      !op.has_value() || !at::globalContext().userEnabledMkldnn() || !prefers_onednn()) {
    return 0;
  }
  const at::Tensor weight = right.contiguous();
  std::int64_t done = 0;
  while (const std::int64_t rows = next_onednn_rows(product, done)) {
    torch::jit::Stack stack{left.narrow(0, done, rows).contiguous(),
                            weight,
                            bias.defined() ? c10::IValue(bias.contiguous()) : c10::IValue(),
                            "none",
                            c10::List<std::optional<at::Scalar>>(),
                            ""};
    op->callBoxed(stack);
    const at::Tensor own = output.narrow(0, done, rows);
    accumulates ? own.add_(stack[0].toTensor()) : own.copy_(stack[0].toTensor());
    done += rows;
  }
  return done;
}

at::Tensor linear_kernel(const at::Tensor& input, const at::Tensor& weight,
                         const OptionalTensor& bias) {
  at::Tensor output = allocate_linear(input, weight, bias);
  multiply({as_rows(input), weight, bias.value_or(at::Tensor())}, as_rows(output));
  return output;
}

}  // namespace

void multiply(const Product& product, at::Tensor output) {
  at::Tensor left = product.left;
  if (const std::int64_t done = multiply_by_onednn(product, output); done > 0) {
    left = left.slice(0, done);
    output = output.slice(0, done);
  }
  if (const at::Tensor& addend = product.accumulates ? output : product.bias; addend.defined()) {
    at::addmm_out(output, addend, left, product.right.t());
  } else {
    at::mm_out(output, left, product.right.t());
  }
}

TORCH_LIBRARY_IMPL(torchqrnn, CPU, library) {
  library.impl("_linear", TORCH_FN(linear_kernel));
}

}  // namespace torchqrnn::ops::cpu
