// Describes a level to the fused kernels in kernels/cuda/sm90.
#pragma once

#include <cuda_runtime_api.h>

#include "ops/levels/backend.h"

namespace torchqrnn::ops::levels {

/// Whether they were built, and this card runs them.
bool has_fused_kernels(const cudaDeviceProp& card);

/// See `Backend`.
void launch_fused_forward(const Level& level, int stage, const States& states,
                          const PerDirection<at::Tensor>& outputs);
void launch_fused_backward(const Level& level, int stage, const States& states,
                           const PerDirection<at::Tensor>& output_grads, const GateGrads& grads);
at::Tensor allocate_fused_bias_sums(const Level& level);

}  // namespace torchqrnn::ops::levels
