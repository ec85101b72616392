#include "kernels/cuda/scan/backward.cuh"
#include "kernels/cuda/scan/instances.cuh"

namespace torchqrnn::ops::cuda {

void launch_scan_backward(const ScanArgs& args, Rule rule, Element element, const ScanPlan& plan,
                          cudaStream_t stream) {
  launch_scan<true>(args, rule, element, plan, stream,
                    [&]<typename T, Rule R, SegmentShape S>() -> ScanKernel {
                      return scan_backward<T, R, S.width, S.steps, S.blocks_per_sm>;
                    });
}

}  // namespace torchqrnn::ops::cuda
