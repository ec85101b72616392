// The line between torch and nvcc: neither sees the other's headers.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/scan/launch_plan.h"

namespace torchqrnn::kernels::cuda {

void launch_scan_forward(const ScanArgs& args, const Rule& rule, Element element,
                         const ScanPlan& plan, cudaStream_t stream);

void launch_scan_backward(const ScanArgs& args, const Rule& rule, Element element,
                          const ScanPlan& plan, cudaStream_t stream);

void launch_window(const WindowArgs& args, Element element, bool backward, cudaStream_t stream);

}  // namespace torchqrnn::kernels::cuda
