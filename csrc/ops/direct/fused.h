// Describes a level to the fused kernels in kernels/cuda/sm90.
#pragma once

#include "ops/direct/backend.h"

namespace torchqrnn::ops::direct {

/// Whether they were built, and the current device runs them.
bool has_fused_kernels();

/// See `Backend`.
at::Tensor launch_fused_forward(const Level& level, int stage, const States& states,
                                const PerDirection<at::Tensor>& outputs, bool training);
void launch_fused_backward(const Level& level, int stage, const States& states,
                           const PerDirection<at::Tensor>& output_grads, const GateGrads& grads);
at::Tensor allocate_fused_bias_sums(const Level& level);

}  // namespace torchqrnn::ops::direct
