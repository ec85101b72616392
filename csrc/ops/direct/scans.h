// The scans of the portable path, on parts of a level's joined tensors.
#pragma once

#include "ops/direct/backend.h"

namespace torchqrnn::ops::direct {

inline at::Tensor allocate_output(const Level& level) {
  const at::Tensor& input = level.input;
  return allocate({input.size(0), input.size(1), level.directions * level.units()}, input);
}

/// A direction's part of the level's output, or of its gradient.
inline at::Tensor side_of(const Level& level, int direction, const at::Tensor& joined) {
  return part(joined, 2, direction * level.units(), level.units());
}

/// A direction's gates, or their gradients, out of its group's matrix.
inline at::Tensor gates_of(const Level& level, int direction, const at::Tensor& matrix) {
  return steps_of(part(matrix, 1, level.first_gate(direction), level.gate_rows), level.input);
}

/// Runs either pass of a direction's scan. In backward, `output` is its gradient.
inline at::Tensor scan_direction(const Level& level, int direction, const at::Tensor& gates,
                                 const at::Tensor& checkpoints, const States& states,
                                 const at::Tensor& output, ScanPass pass,
                                 const at::Tensor& gate_grads = {}) {
  const SequenceLayout layout = level.layout_of(direction);
  kernels::ScanArgs args;
  if (gate_grads.defined()) {
    describe_gates(args.gate_grads, layout, gate_grads, std::nullopt, level.pooling.rule);
  }
  args.first_cells = states.of(states.first_cells, direction);
  args.carry_in = states.of(states.entering, direction);
  args.carry_out = states.of(states.leaving, direction);
  args.last_output = states.of(states.last_outputs, direction);
  args.checkpoints = address(checkpoints);
  return launch_scan(
      backend_of(level.input)->scan, args, layout,
      {.x = gates_of(level, direction, gates), .mask = if_defined(level.masks[direction])}, output,
      level.pooling.scan_options(), pass);
}

}  // namespace torchqrnn::ops::direct
