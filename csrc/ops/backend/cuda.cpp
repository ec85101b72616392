// The GPU's back end. Each call takes the current stream afresh.
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/env.h>

#include "kernels/cuda/copy/copy.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/sum/sum.h"
#include "kernels/cuda/summary/summary.h"
#include "ops/backend/backend.h"

namespace torchqrnn::ops {
namespace {

namespace gpu = kernels::cuda;

class CudaBackend final : public Backend {
 public:
  std::int64_t alignment() const override { return 16; }

  bool uses_tf32(Precision precision) const override {
    // NVIDIA's libraries obey this variable by themselves, but our kernels must be told.
    static const bool is_overridden = c10::utils::get_env("NVIDIA_TF32_OVERRIDE") == "0";
    const at::Context& context = at::globalContext();
    // Without cuDNN, nn.LSTM is made of ordinary GEMMs.
    const bool of_cudnn = precision == Precision::OfLstm && context.userEnabledCuDNN();
    const at::Float32Op op = of_cudnn ? at::Float32Op::RNN : at::Float32Op::MATMUL;
    return !is_overridden &&
           context.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
  }

  at::Tensor empty(at::IntArrayRef sizes, at::ScalarType dtype, at::Device device) const override {
    return at::detail::empty_cuda(sizes, dtype, device, std::nullopt);
  }

  /// The kernel adds two tensors of one layout, and rounds float32 to half precision. Any other
  /// sum or cast is left to ATen.
  void copy(c10::ArrayRef<Copy> copies) const override {
    if (copies.size() > gpu::kMaxCopies) {
      copy(copies.slice(gpu::kMaxCopies));
      copies = copies.slice(0, gpu::kMaxCopies);
    }
    gpu::Copies all;
    c10::SmallVector<at::Tensor, 4> sources;
    for (const auto& [given, target, addend] : copies) {
      const bool adds = addend.defined() && addend.dtype() == given.dtype() &&
                        addend.strides() == given.strides();
      at::Tensor& source =
          sources.emplace_back(addend.defined() && !adds ? given.add(addend) : given);
      const bool rounds = source.scalar_type() == at::kFloat && target.element_size() == 2;
      const bool fits = rounds || source.dtype() == target.dtype();
      if (!fits) {
        source = (adds ? source.add(addend) : source).to(target.dtype());
      }
      all.of[all.count++] = {
          {address(source), source.stride(0), source.stride(1), source.stride(2)},
          adds && fits ? address(addend) : nullptr,
          rounds ? 1 : 0,
          {source.size(0), source.size(1), source.size(2)},
          address(target),
          {target.size(0), target.size(1), target.size(2)}};
    }
    gpu::launch_copies(all, element_of(copies[0].target), c10::cuda::getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }

  void clear(const at::Tensor& matrix) const override {
    const std::size_t bytes = matrix.element_size();
    C10_CUDA_CHECK(cudaMemset2DAsync(matrix.data_ptr(), matrix.stride(0) * bytes, 0,
                                     matrix.size(1) * bytes, matrix.size(0),
                                     c10::cuda::getCurrentCUDAStream()));
  }

  at::Tensor sum_rows(const at::Tensor& matrix) const override {
    if (matrix.scalar_type() != at::kFloat || matrix.size(0) > gpu::kMostSummedRows) {
      return matrix.sum(0);
    }
    at::Tensor sums = allocate({matrix.size(1)}, matrix);
    gpu::launch_row_sum(matrix.const_data_ptr<float>(), sums.data_ptr<float>(),
                        static_cast<int>(matrix.size(0)), matrix.size(1),
                        c10::cuda::getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return sums;
  }

  at::Tensor transpose(const at::Tensor& matrix, std::int64_t columns) const override {
    const std::int64_t cache_line = 128 / matrix.element_size();
    const std::int64_t pitch = kernels::ceil_div(columns, cache_line) * cache_line;
    const at::Tensor result = allocate({matrix.size(1), pitch}, matrix);
    gpu::launch_transpose({address(matrix), address(result), matrix.size(0), matrix.size(1), pitch},
                          element_of(matrix), c10::cuda::getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return subview(result, 1, 0, columns);
  }

  void gemm(const Gemm& gemm, const at::Tensor& output) const override {
    cublas_gemm(gemm, output);
  }

  void window(const kernels::WindowArgs& args, bool backward,
              const at::Tensor& like) const override {
    gpu::launch_window(args, element_of(like), backward, c10::cuda::getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }

  at::Tensor scan(const kernels::ScanArgs& args, const Rule& rule, ScanPass pass,
                  const at::Tensor& like) const override {
    const c10::cuda::CUDAGuard guard(like.device());
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    const bool backward = pass != ScanPass::Forward;
    const bool sums_gates = pass == ScanPass::BackwardWithBias;
    gpu::ScanPlan plan = gpu::plan_scan(
        args,
        {rule, static_cast<int>(like.element_size()), backward, gpu::cuts_of(args), sums_gates},
        at::cuda::getCurrentDeviceProperties()->multiProcessorCount);
    TORCH_CHECK(plan.blocks <= std::numeric_limits<int>::max(), "torchqrnn: input is too large");
    c10::DataPtr lookback;
    if (plan.lookback_bytes > 0) {
      lookback = at::cuda::getCUDADeviceAllocator()->allocate(plan.lookback_bytes);
      plan.tiling.lookback = lookback.get();
      C10_CUDA_CHECK(cudaMemsetAsync(lookback.get(), 0xFF, plan.lookback_bytes, stream));
    }
    at::Tensor sums;
    if (sums_gates) {
      sums = allocate({plan.sum_rows, rule.gates * args.units}, like,
                      at::toOpMathType(like.scalar_type()));
      plan.tiling.gate_sums = sums.data_ptr();
    }
    (backward ? gpu::launch_scan_backward : gpu::launch_scan_forward)(args, rule, element_of(like),
                                                                      plan, stream);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return sums;
  }

  at::Tensor summarize(const kernels::ScanArgs& args, const Rule& rule, ScanPass pass,
                       const at::Tensor& like) const override {
    const int chunks =
        gpu::summary_chunks(args, at::cuda::getCurrentDeviceProperties()->multiProcessorCount);
    at::Tensor maps =
        allocate({2 * std::int64_t{1 + chunks}, 1, args.batch, args.units + args.spare}, like,
                 at::toOpMathType(like.scalar_type()));
    gpu::launch_summary(args, rule, element_of(like), pass != ScanPass::Forward, maps.data_ptr(),
                        chunks, c10::cuda::getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return maps;
  }
};

}  // namespace

const Backend& cuda_backend() {
  static const CudaBackend backend;
  return backend;
}

}  // namespace torchqrnn::ops
