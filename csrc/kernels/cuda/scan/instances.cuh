// Picks the compiled kernel that a plan calls for.
#pragma once

#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/launch.h"

namespace torchqrnn::ops::cuda {

using ScanKernel = void (*)(ScanArgs, Tiling);

/// `kernel_for.template operator()<T, R, shape>()` names an instance of the kernel.
template <bool Backward, typename KernelFor>
void launch_scan(const ScanArgs& args, Rule rule, Element element, const ScanPlan& plan,
                 cudaStream_t stream, const KernelFor& kernel_for) {
  ScanKernel kernel = nullptr;
  with_element(element, [&]<typename T>() {
    with_rule(rule, [&]<Rule R>() {
      if constexpr (has_kernel(R, sizeof(T), Backward)) {
        constexpr ScanKind kKind{R, sizeof(T), Backward};
        const ScanKernel by_access[] = {
            kernel_for.template operator()<T, R, segment_shape(kKind, Access::Scalar)>(),
            kernel_for.template operator()<T, R, segment_shape(kKind, Access::Vector)>(),
            kernel_for.template operator()<T, R, segment_shape(kKind, Access::Narrow)>()};
        kernel = by_access[static_cast<int>(plan.access)];
      }
    });
  });
  kernel<<<plan.blocks, dim3(plan.lanes, plan.segments), plan.shared_bytes, stream>>>(args,
                                                                                      plan.tiling);
}

}  // namespace torchqrnn::ops::cuda
