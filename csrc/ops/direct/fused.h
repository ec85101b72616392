// Describes a level to the fused kernels in kernels/cuda/sm90.
#pragma once

#include "ops/direct/operands.h"

namespace torchqrnn::ops::direct {

/// Whether they were built, and the current device runs them.
bool has_fused_kernels();

/// See `Backend`.
at::Tensor launch_fused_forward(const Operands& operands, const States& states, const at::Tensor& output, bool training);
at::Tensor launch_fused_backward(const Operands& operands, const States& states, const at::Tensor& output_grad,
                                 const at::Tensor& checkpoints, const PerDirection<at::Tensor>& gate_grads, bool with_bias);

}  // namespace torchqrnn::ops::direct
