#include "ops/direct/level.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>

#include "ops/direct/products.h"

namespace torchqrnn::ops::direct {
namespace {

/// A direction's gates, or their gradients, out of its group's matrix.
at::Tensor gates_of(const Operands& operands, int direction, const at::Tensor& matrix) {
  const at::Tensor& input = operands.input;
  return matrix.as_strided({input.size(0), input.size(1), operands.level.gate_rows()},
                           {input.size(1) * matrix.stride(0), matrix.stride(0), matrix.stride(1)},
                           matrix.storage_offset() + operands.first_gate(direction) * matrix.stride(1));
}

/// Runs either pass of a direction's scan. `joined` is the level's output, or its gradient.
at::Tensor scan_direction(const Operands& operands, int direction, const at::Tensor& gates, const at::Tensor& checkpoints,
                          const States& states, const at::Tensor& joined, ScanPass pass, const at::Tensor& gate_grads = {}) {
  const Level& level = operands.level;
  const SequenceLayout layout = level.layout_of(direction);
  kernels::ScanArgs args;
  if (gate_grads.defined()) {
    describe_gates(args.gate_grads, layout, gate_grads, std::nullopt, level.rule());
  }
  args.first_cells = states.of(states.first_cells, direction);
  args.carry_in = states.of(states.entering, direction);
  args.carry_out = states.of(states.leaving, direction);
  args.last_output = states.of(states.last_outputs, direction);
  args.checkpoints = address(checkpoints);
  return launch_scan(operands.backend.scan, args, layout,
                     {.x = gates_of(operands, direction, gates), .mask = if_defined(level.masks[direction])},
                     part(joined, 2, direction * level.units(), level.units()), level.scan_options(), pass);
}

at::Tensor allocate_output(const Operands& operands) {
  const at::Tensor& input = operands.input;
  return at::empty({input.size(0), input.size(1), operands.level.directions() * operands.level.units()}, input.options());
}

at::Tensor portable_forward(const Operands& operands, const States& states, Kept* kept) {
  const Level& level = operands.level;
  at::Tensor output;
  at::Tensor gates;
  for (int direction = 0; direction < level.directions(); ++direction) {
    if (operands.first_gate(direction) == 0) {
      gates.reset();
      gates = group_gates(operands, operands.group_of(direction));
    }
    // Only now, when the windows are gone.
    output = output.defined() ? output : allocate_output(operands);
    at::Tensor checkpoints;
    if (kept != nullptr) {
      checkpoints = at::empty_symint({checkpoint_size(level.layout, output, level.units())},
                                     gates.options().dtype(at::toOpMathType(level.dtype)));
      kept->checkpoints[direction] = checkpoints;
      kept->gates[operands.group_of(direction)] = gates;
    }
    scan_direction(operands, direction, gates, checkpoints, states, output, ScanPass::Forward);
  }
  return output;
}

/// The products read the padding, so it must be finite.
at::Tensor allocate_gate_grads(const Operands& operands) {
  const std::int64_t own = operands.level.gate_rows();
  at::Tensor grads = at::empty({operands.rows(), operands.group_size * operands.gate_rows}, operands.input.options());
  if (own < operands.gate_rows) {
    grads.as_strided({operands.rows() * operands.group_size, operands.gate_rows - own}, {operands.gate_rows, 1}, own).zero_();
  }
  return grads;
}

void portable_backward(const Operands& operands, const Kept& kept, const at::Tensor& output_grad,
                       const States& states, const Wanted& wanted, Grads& grads) {
  for (int group = 0; group < operands.groups(); ++group) {
    const at::Tensor gate_grads = allocate_gate_grads(operands);
    for (int direction = group * operands.group_size; operands.group_of(direction) == group; ++direction) {
      const at::Tensor own = gates_of(operands, direction, gate_grads);
      at::Tensor& bias = grads.biases[direction];
      bias = scan_direction(operands, direction, kept.gates[group].contiguous(), kept.checkpoints[direction].contiguous(), states, output_grad,
                            wanted.biases ? ScanPass::BackwardWithBias : ScanPass::Backward, own);
      if (wanted.biases && !bias.defined()) {
        bias = as_rows(own).sum(0);
      }
    }
    add_product_grads(operands, group, gate_grads, wanted, grads);
  }
}

void fused_backward(const Operands& operands, const Kept& kept, const at::Tensor& output_grad,
                    const States& states, const Wanted& wanted, Grads& grads) {
  const Level& level = operands.level;
  PerDirection<at::Tensor> gate_grads;
  for (int group = 0; group < operands.groups(); ++group) {
    gate_grads[group] = allocate_gate_grads(operands);
  }
  const at::Tensor biases = operands.backend.backward_at_once(operands, states, output_grad, kept.checkpoints[0].contiguous(), gate_grads, wanted.biases);
  for (int direction = 0; wanted.biases && direction < level.directions(); ++direction) {
    grads.biases[direction] = part(biases, 0, direction * level.gate_rows(), level.gate_rows());
  }
  for (int group = 0; group < operands.groups(); ++group) {
    add_product_grads(operands, group, std::exchange(gate_grads[group], {}), wanted, grads);
  }
}

}  // namespace

void* States::of(const at::Tensor& all, int direction) const {
  return all.defined() ? static_cast<char*>(address(all)) + (row + direction) * all.size(1) * all.size(2) * all.element_size() : nullptr;
}

at::Tensor forward(Level& level, const at::Tensor& input, const States& states, Kept* kept) {
  backend_of(input)->plan(level, input, kept != nullptr);
  const Operands operands(level, input, /*joins=*/level.path == Path::Portable);
  if (kept != nullptr) {
    kept->input = operands.input;
  }
  if (level.path == Path::Portable) {
    return portable_forward(operands, states, kept);
  }
  at::Tensor output = allocate_output(operands);
  at::Tensor checkpoints = operands.backend.forward_at_once(operands, states, output, kept != nullptr);
  if (kept != nullptr) {
    kept->checkpoints[0] = std::move(checkpoints);
  }
  return output;
}

void backward(const Level& level, const Kept& kept, const at::Tensor& output_grad,
              const States& states, const Wanted& wanted, Grads& grads) {
  const Operands operands(level, kept.input, /*joins=*/true);
  (level.path == Path::Portable ? portable_backward : fused_backward)(operands, kept, output_grad, states, wanted, grads);
  if (wanted.input) {
    const at::Tensor& input = operands.input;
    grads.input = grads.input.as_strided({input.size(0), input.size(1), level.features()},
                                         {input.size(1) * operands.features, operands.features, 1});
  }
}

}  // namespace torchqrnn::ops::direct
