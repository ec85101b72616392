// The CPU's back end.
#include <ATen/EmptyTensor.h>

#include "ops/backend/backend.h"

namespace torchqrnn::ops {

bool prefers_own_cpu_gemm(at::ScalarType dtype, std::int64_t rows) {
  // A BLAS packs the weight at every call, which few rows cannot repay. On AMD's processors, MKL is
  // slow at any size. Below the highest precision, torch may use a processor's bfloat16 units.
  constexpr std::int64_t kRowsThatRepayPacking = 48;
  return dtype == at::kFloat &&
         (rows < kRowsThatRepayPacking ||
          (kernels::cpu::is_amd() &&
           at::globalContext().float32Precision(
               at::Float32Backend::MKLDNN, at::Float32Op::MATMUL) != at::Float32Precision::BF16));
}

const Backend& backend_of(const at::Tensor& tensor) {
  static const Backend cpu_backend;
  if (!tensor.is_cuda()) {
    return cpu_backend;
  }
  if constexpr (kWithCuda) {
    return cuda_backend();
  }
  TORCH_CHECK(false,
              "torchqrnn was built without CUDA but got a CUDA tensor. Install the CUDA toolkit "
              "that matches torch.version.cuda, put nvcc on PATH, and rebuild from the source "
              "folder with `pip install --force-reinstall --no-deps --no-cache-dir .` or "
              "`make clean build`.");
}

at::Tensor Backend::empty(at::IntArrayRef sizes, at::ScalarType dtype,
                          at::Device /*device*/) const {
  return at::detail::empty_cpu(sizes, dtype);
}

void Backend::copy(c10::ArrayRef<Copy> copies) const {
  for (const auto& [source, target, addend] : copies) {
    target.copy_(addend.defined() ? source.add(addend) : source);
  }
}

at::Tensor Backend::transpose(const at::Tensor& matrix, std::int64_t columns) const {
  return at::constant_pad_nd(matrix.t(), {0, columns - matrix.size(0)}).contiguous();
}

void Backend::gemm(const Gemm& gemm, const at::Tensor& output) const {
  if (output.dtype() != gemm.left.dtype()) {
    const at::Tensor rounded = at::linear(gemm.left, gemm.right, gemm.bias);
    gemm.accumulates ? output.add_(rounded) : output.copy_(rounded);
    return;
  }
  if (prefers_own_cpu_gemm(output.scalar_type(), output.size(0))) {
    const at::Tensor bias = contiguous_if_given(gemm.bias);
    kernels::cpu::instruction_set().gemm({cpu_matrix(gemm.left), cpu_matrix(gemm.right),
                                          cpu_matrix(output), address(bias), gemm.accumulates});
    return;
  }
  at::Tensor target = output;
  if (const at::Tensor& addend = gemm.accumulates ? output : gemm.bias; addend.defined()) {
    at::addmm_out(target, addend, gemm.left, transpose_view(gemm.right));
  } else {
    at::mm_out(target, gemm.left, transpose_view(gemm.right));
  }
}

void Backend::window(const kernels::WindowArgs& args, bool backward, const at::Tensor& like) const {
  kernels::cpu::window(args, element_of(like), backward);
}

at::Tensor Backend::scan(const kernels::ScanArgs& args, const Rule& rule, ScanPass pass,
                         const at::Tensor& like) const {
  kernels::cpu::instruction_set().scan(args, rule, element_of(like), pass != ScanPass::Forward);
  return {};
}

/// The scan is affine in the value c₀ that enters it, so decay = (scan(2⁶⁰) − scan(c₀)) / 2⁶⁰.
/// Beside so large a number, neither c₀ nor the rounding of the gain shows.
at::Tensor Backend::summarize(const kernels::ScanArgs& args, const Rule& rule, ScanPass pass,
                              const at::Tensor& like) const {
  constexpr double kLarge = 0x1p60;
  at::Tensor map =
      allocate({2, 1, args.batch, args.units}, like, at::toOpMathType(like.scalar_type()));
  const at::Tensor large = at::full_like(map[0], kLarge);
  if (rule.turns) {
    large.slice(2, 1, std::nullopt, 2).zero_();
  }
  kernels::ScanArgs trial = args;
  trial.carry_out = address(map[1]);
  scan(trial, rule, pass, like);
  trial.carry_in = address(large);
  trial.carry_out = address(map[0]);
  scan(trial, rule, pass, like);
  map[0].sub_(map[1]).div_(kLarge).clamp_(rule.turns ? -1 : 0, 1);
  return map;
}

}  // namespace torchqrnn::ops
