#include "kernels/cuda/scan/forward.cuh"
#include "kernels/cuda/scan/instances.cuh"

namespace torchqrnn::ops::cuda {

void launch_scan_forward(const ScanArgs& args, Rule rule, Element element, const ScanPlan& plan,
                         cudaStream_t stream) {
  launch_scan<false>(args, rule, element, plan, stream,
                     [&]<typename T, Rule R, SegmentShape S>() -> ScanKernel {
                       return scan_forward<T, R, S.width, S.steps, S.blocks_per_sm>;
                     });
}

}  // namespace torchqrnn::ops::cuda
