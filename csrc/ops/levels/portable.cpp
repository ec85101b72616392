#include "ops/levels/portable.h"

#include <ATen/ops/cat.h>

#include "ops/levels/operands.h"
#include "ops/levels/products.h"
#include "ops/levels/scans.h"

namespace torchqrnn::ops::levels {

void pool_direction(Level& level, int direction, const StageStates& states, const at::Tensor& gates,
                    const at::Tensor& output) {
  const auto pool_into = [&](int stage, const at::Tensor& target) {
    if (const at::Tensor& condition = level.conditions[direction]; condition.defined()) {
      gates_of(level, stage, direction, gates)
          .add_(part(condition, 1, level.first_row_of(stage), level.rows_of(stage))
                    .unsqueeze(level.layout.time_dim()));
    }
    scan_forward(level, stage, direction, states[stage], gates, target);
  };
  if (level.has_two_stages()) {
    pool_into(0, allocate_cells(level, direction));
    if (states[0].relay != nullptr) {
      const at::Tensor first = states[0].row_of(states[0].entering, direction);
      level.cells[direction].first = allocate({1, first.size(1), level.padded_cells}, gates);
      backend_of(first).copy(Copy{first, level.cells[direction].first});
    }
    add_cell_gates(level, direction, gates);
    output_cells(level, direction, output);
  }
  pool_into(level.last_stage(), stage_of(level, level.last_stage(), output));
}

at::Tensor portable_forward(Level& level, const StageStates& states, bool training) {
  at::Tensor output;
  at::Tensor gates;
  for (int direction = 0; direction < level.directions; ++direction) {
    if (level.first_gate(direction) == 0) {
      gates.reset();
      gates = group_gates(level, level.group_of(direction));
    }
    // Only now, when the windows are gone.
    output = output.defined() ? output : allocate_output(level);
    pool_direction(level, direction, states, gates, side_of(level, direction, output));
    if (training) {
      level.gates[level.group_of(direction)] = gates;
    } else {
      level.cells[direction].steps.reset();
    }
  }
  return output;
}

void portable_backward(const Level& level, at::Tensor output_grad, const StageStates& states,
                       const Wanted& wanted, Grads& grads) {
  for (int group = 0; group < level.groups(); ++group) {
    const at::Tensor gate_grads = allocate_gate_grads(level, group);
    for (int direction = group * level.group_size; level.group_of(direction) == group;
         ++direction) {
      const auto unpool = [&](int stage, const at::Tensor& grad) {
        return scan_backward(level, stage, direction, states[stage], grad, gate_grads,
                             wanted.biases, grads.first_cells[direction]);
      };
      at::Tensor& bias = grads.biases[direction];
      const at::Tensor side = side_of(level, direction, output_grad);
      bias = unpool(level.last_stage(), stage_of(level, level.last_stage(), side));
      if (level.has_two_stages()) {
        const at::Tensor first = unpool(
            0,
            with_output_grad(level, cell_grads(level, direction, gate_grads, wanted, grads), side));
        bias = wanted.biases ? at::cat({first, bias}, -1) : bias;
      }
    }
    if (group + 1 == level.groups()) {
      output_grad.reset();
    }
    add_product_grads(level, group, gate_grads, wanted, grads);
  }
}

}  // namespace torchqrnn::ops::levels
