// The scans of the portable path, on parts of a level's joined tensors.
#pragma once

#include "ops/levels/backend.h"

namespace torchqrnn::ops::levels {

/// A direction's part of the level's output, or of its gradient.
inline at::Tensor side_of(const Level& level, int direction, const at::Tensor& joined) {
  return part(joined, 2, direction * level.width(), level.width());
}

/// Where a stage's cells are in such a part.
inline at::Tensor stage_of(const Level& level, int stage, const at::Tensor& side) {
  return part(side, 2, stage == level.last_stage() ? 0 : level.output_units(),
              level.stages[stage].units);
}

/// A GRU's output also holds the cells that its first stage has made.
inline void output_cells(const Level& level, int direction, const at::Tensor& side) {
  if (level.kind->is_gru) {
    stage_of(level, 0, side).copy_(part(level.cells[direction].steps, 2, 0, level.stages[0].units));
  }
}

/// The first stage's gradient, from the second one's share of it.
inline at::Tensor with_output_grad(const Level& level, const at::Tensor& grad,
                                   const at::Tensor& side) {
  return level.kind->is_gru ? grad.add_(stage_of(level, 0, side)) : grad;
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
