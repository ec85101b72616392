// Each call takes its device and stream afresh.
#include <ATen/OpMathType.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <limits>

#include "kernels/cuda/launch.h"
#include "ops/scan/backend.h"

namespace torchqrnn::ops {

at::Tensor scan_on_cuda(const kernels::ScanArgs& args, const Rule& rule, ScanPass pass,
                        const at::Tensor& like) {
  namespace gpu = kernels::cuda;
  const c10::cuda::CUDAGuard guard(like.device());
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  const bool backward = pass != ScanPass::Forward;
  const bool sums_gates = pass == ScanPass::BackwardWithBias;
  gpu::ScanPlan plan = gpu::plan_scan(
      args, {rule, static_cast<int>(like.element_size()), backward, gpu::cuts_of(args), sums_gates},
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
    sums =
        at::detail::empty_cuda({plan.sum_rows, rule.gates * args.units},
                               at::toOpMathType(like.scalar_type()), like.device(), std::nullopt);
    plan.tiling.gate_sums = sums.data_ptr();
  }
  (backward ? gpu::launch_scan_backward : gpu::launch_scan_forward)(args, rule, element_of(like),
                                                                    plan, stream);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return sums;
}

}  // namespace torchqrnn::ops
