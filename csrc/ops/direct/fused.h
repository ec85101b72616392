// Describes a level to the fused kernels in kernels/cuda/sm90.
#pragma once

#include "ops/direct/backend.h"

namespace torchqrnn::ops::direct {

/// Whether they were built, and the current device runs them.
bool has_fused_kernels();

/// See `Backend`.
at::Tensor launch_fused_forward(const Level& level, const States& states, const at::Tensor& output,
                                bool training);
at::Tensor launch_fused_backward(const Level& level, const States& states,
                                 const at::Tensor& output_grad,
                                 const PerDirection<at::Tensor>& gate_grads, bool with_bias);

}  // namespace torchqrnn::ops::direct
