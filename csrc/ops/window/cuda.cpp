#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "kernels/cuda/launch.h"
#include "ops/sequence/strided.h"
#include "ops/window/window.h"

namespace torchqrnn::ops {

void window_on_cuda(const kernels::WindowArgs& args, bool backward, const at::Tensor& like) {
  const c10::cuda::CUDAGuard guard(like.device());
  kernels::cuda::launch_window(args, element_of(like), backward, c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace torchqrnn::ops
