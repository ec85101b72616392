// Picks the compiled kernel that a plan calls for.
#pragma once

#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/launch.h"

namespace torchqrnn::kernels::cuda {

using ScanKernel = void (*)(ScanArgs, Tiling);

/// `kernel_for.template operator()<T, R, shape, cuts>()` names an instance of the kernel.
template <bool Backward, bool Cuts, typename KernelFor>
ScanKernel find_kernel(const Rule& rule, Element element, Access access,
                       const KernelFor& kernel_for) {
  ScanKernel kernel = nullptr;
  with_element(element, [&]<typename T>() {
    Rules::with(rule, [&]<typename R>() {
      constexpr ScanKind kKind{Rules::of<R>(), sizeof(T), Backward, Cuts};
      if constexpr (kKind.rule.has_kernel(sizeof(T), Backward, Cuts)) {
        const ScanKernel by_access[] = {
            kernel_for.template operator()<T, R, segment_shape(kKind, Access::Scalar), Cuts>(),
            kernel_for.template operator()<T, R, segment_shape(kKind, Access::Vector), Cuts>(),
            kernel_for.template operator()<T, R, segment_shape(kKind, Access::Narrow), Cuts>()};
        kernel = by_access[static_cast<int>(access)];
      }
    });
  });
  return kernel;
}

template <bool Backward, typename KernelFor>
void launch_scan(const ScanArgs& args, const Rule& rule, Element element, const ScanPlan& plan,
                 cudaStream_t stream, const KernelFor& kernel_for) {
  const ScanKernel kernel =
      args.has_cuts() ? find_kernel<Backward, true>(rule, element, plan.access, kernel_for)
                      : find_kernel<Backward, false>(rule, element, plan.access, kernel_for);
  kernel<<<plan.blocks, dim3(plan.lanes, plan.segments), plan.shared_bytes, stream>>>(args,
                                                                                      plan.tiling);
}

}  // namespace torchqrnn::kernels::cuda
