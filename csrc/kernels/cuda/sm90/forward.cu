#include "kernels/cuda/sm90/forward_epilogue.cuh"
#include "kernels/cuda/sm90/layer.cuh"

namespace torchqrnn::kernels::cuda::sm90 {

cudaError_t launch_forward(const LayerArgs& args, const Rule& rule, Element element,
                           cudaStream_t stream) {
  return launch_layer<ForwardEpilogue>(args, rule, element, stream);
}

}  // namespace torchqrnn::kernels::cuda::sm90
