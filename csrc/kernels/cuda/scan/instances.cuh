// Picks the compiled kernel that a plan calls for.
#pragma once

#include "kernels/cuda/common/packed.cuh"
#include "kernels/cuda/launch.h"

namespace torchqrnn::kernels::cuda {

using ScanKernel = void (*)(ScanArgs, Tiling);

/// `kernel_for.template operator()<T, R, shape, cuts>()` names an instance of the kernel.
template <bool Backward, Cuts C, typename KernelFor>
ScanKernel find_kernel(const Rule& rule, Element element, Access access,
                       const KernelFor& kernel_for) {
  ScanKernel kernel = nullptr;
  with_element(element, [&]<typename T>() {
    Rules::with(rule, [&]<typename R>() {
      constexpr ScanKind kKind{Rules::of<R>(), sizeof(T), Backward, C};
      if constexpr (kKind.rule.has_kernel(sizeof(T), Backward, C != Cuts::None)) {
        // The general kernel serves resets too, where more speed is not worth the compile time.
        constexpr Cuts kGeneral = C == Cuts::None ? C : Cuts::Any;
        constexpr Cuts kFast = R::kPooling && sizeof(T) < 8 ? C : kGeneral;
        const ScanKernel by_access[] = {
            kernel_for.template operator()<T, R, segment_shape(kKind, Access::Scalar), kGeneral>(),
            kernel_for.template operator()<T, R, segment_shape(kKind, Access::Vector), kFast>(),
            kernel_for.template operator()<T, R, segment_shape(kKind, Access::Narrow), kFast>()};
        kernel = by_access[static_cast<int>(access)];
      }
    });
  });
  return kernel;
}

template <bool Backward, typename KernelFor>
void launch_scan(const ScanArgs& args, const Rule& rule, Element element, const ScanPlan& plan,
                 cudaStream_t stream, const KernelFor& kernel_for) {
  constexpr std::array kFinders{find_kernel<Backward, Cuts::None, KernelFor>,
                                find_kernel<Backward, Cuts::Resets, KernelFor>,
                                find_kernel<Backward, Cuts::Any, KernelFor>};
  const ScanKernel kernel =
      kFinders[static_cast<int>(cuts_of(args))](rule, element, plan.access, kernel_for);
  kernel<<<plan.blocks, dim3(plan.lanes, plan.segments), plan.shared_bytes, stream>>>(args,
                                                                                      plan.tiling);
}

}  // namespace torchqrnn::kernels::cuda
