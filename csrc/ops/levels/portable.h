// The portable path: the library's products, and a scan for each stage and direction.
#pragma once

#include "ops/levels/level.h"

namespace torchqrnn::ops::levels {

/// From its group's gates to a direction's side of the output.
void pool_direction(Level& level, int direction, const StageStates& states, const at::Tensor& gates,
                    const at::Tensor& output);

at::Tensor portable_forward(Level& level, const StageStates& states, bool training);

void portable_backward(const Level& level, at::Tensor output_grad, const StageStates& states,
                       const Wanted& wanted, Grads& grads);

}  // namespace torchqrnn::ops::levels
