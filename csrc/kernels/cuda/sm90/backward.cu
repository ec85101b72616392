#include "kernels/cuda/sm90/backward_epilogue.cuh"
#include "kernels/cuda/sm90/layer.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

cudaError_t launch_backward(const LayerArgs& args, const Rule& rule, Element element,
                            cudaStream_t stream) {
  return launch_layer<BackwardEpilogue>(args, rule, element, stream);
}

}  // namespace torchqrnn::kernels::cuda::sm90
