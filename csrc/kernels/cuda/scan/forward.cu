#include "kernels/cuda/scan/forward.cuh"
#include "kernels/cuda/scan/instances.cuh"

namespace torchqrnn::kernels::cuda {

void launch_scan_forward(const ScanArgs& args, const Rule& rule, Element element,
                         const ScanPlan& plan, cudaStream_t stream) {
  launch_scan<false>(args, rule, element, plan, stream,
                     [&]<typename T, typename R, SegmentShape S, Cuts C>() -> ScanKernel {
                       return scan_forward<T, R, S.width / R::kUnits, S.steps, S.blocks_per_sm, C>;
                     });
}

}  // namespace torchqrnn::kernels::cuda
