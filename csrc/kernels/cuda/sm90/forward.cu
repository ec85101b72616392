#include "kernels/cuda/sm90/forward_epilogue.cuh"
#include "kernels/cuda/sm90/layer.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

cudaError_t launch_forward(const LayerArgs& args, const Rule& rule, Element element,
                           cudaStream_t stream) {
  return with_instance(args, rule, element, [&]<typename T, typename R, bool HasResets>() {
    return launch_instance<T, R, ForwardEpilogue<T, R, HasResets>>(args, stream);
  });
}

}  // namespace torchqrnn::kernels::cuda::sm90
