// The scans of the portable path, on parts of a level's joined tensors.
#pragma once

#include "ops/levels/backend.h"

namespace torchqrnn::ops::levels {

/// A direction's part of the level's output, or of its gradient.
inline at::Tensor side_of(const Level& level, int direction, const at::Tensor& joined) {
  return part(joined, 2, direction * level.output_units(), level.output_units());
}

/// A stage's gates, or their gradients, out of its group's matrix.
inline at::Tensor gates_of(const Level& level, int stage, int direction, const at::Tensor& matrix) {
  return steps_of(part(matrix, 1, level.first_gate(direction, stage), level.rows_of(stage)),
                  level.input);
}

/// Runs a stage of one direction.
void scan_forward(const Level& level, int stage, int direction, const States& states,
                  const at::Tensor& gates, const at::Tensor& output);

/// Fills the stage's columns of `gate_grads`. Returns their sum, if asked. `tap_grad` is any
/// gradient that the first cell gets from outside the scan, which a relay must pass on too.
at::Tensor scan_backward(const Level& level, int stage, int direction, const States& states,
                         const at::Tensor& output_grad, const at::Tensor& gate_grads,
                         bool with_bias, const at::Tensor& tap_grad);

}  // namespace torchqrnn::ops::levels
