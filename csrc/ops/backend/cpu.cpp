// The CPU's back end. Its GEMMs go to the BLAS of nn.Linear. On x86 that is MKL, which is far
// slower than oneDNN on AMD's processors. So there large float32 GEMMs go to oneDNN, as nn.LSTM's
// do.
#include <ATen/EmptyTensor.h>
#include <c10/util/env.h>

#include "kernels/cpu/kernels.h"
#include "ops/backend/backend.h"

namespace torchqrnn::ops {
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
std::int64_t next_onednn_rows(const Gemm& gemm, std::int64_t done) {
  const auto rows = static_cast<std::int64_t>(
      std::bit_floor<std::uint64_t>(std::min(gemm.left.size(0) - done, kMostOneDnnRows)));
  return rows >= kFewestOneDnnRows && rows * gemm.right.numel() >= kMultiplicationsWorthOneDnn
             ? rows
             : 0;
}

/// Returns how many of the first rows it has done.
std::int64_t gemm_by_onednn(const Gemm& gemm, const at::Tensor& output) {
  static const auto op = c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
  const auto& [left, right, bias, tf32, accumulates] = gemm;
  if (next_onednn_rows(gemm, 0) == 0 || left.scalar_type() != at::kFloat || left.stride(1) != 1 ||
      (right.stride(1) != 1 && left.size(0) < kRowsWorthTransposing) || !op.has_value() ||
      !at::globalContext().userEnabledMkldnn() || !prefers_onednn()) {
    return 0;
  }
  const at::Tensor weight = right.contiguous();
  std::int64_t done = 0;
  while (const std::int64_t rows = next_onednn_rows(gemm, done)) {
    torch::jit::Stack stack{left.narrow(0, done, rows).contiguous(),
                            weight,
                            bias.defined() ? c10::IValue(bias.contiguous()) : c10::IValue(),
                            "none",
                            c10::List<std::optional<at::Scalar>>(),
                            ""};
    op->callBoxed(stack);
    const at::Tensor target = output.narrow(0, done, rows);
    accumulates ? target.add_(stack[0].toTensor()) : target.copy_(stack[0].toTensor());
    done += rows;
  }
  return done;
}

}  // namespace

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
  const std::int64_t done = gemm_by_onednn(gemm, output);
  const at::Tensor left = subview(gemm.left, 0, done, output.size(0) - done);
  at::Tensor rest = subview(output, 0, done, output.size(0) - done);
  if (const at::Tensor& addend = gemm.accumulates ? rest : gemm.bias; addend.defined()) {
    at::addmm_out(rest, addend, left, transpose_view(gemm.right));
  } else {
    at::mm_out(rest, left, transpose_view(gemm.right));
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
