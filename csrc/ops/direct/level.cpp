#include "ops/direct/level.h"

#include <ATen/OpMathType.h>

#include "ops/direct/pieces.h"
#include "ops/direct/products.h"
#include "ops/direct/scans.h"

namespace torchqrnn::ops::direct {
namespace {

at::Tensor portable_forward(Level& level, const States& states, bool training) {
  at::Tensor output;
  at::Tensor gates;
  for (int direction = 0; direction < level.directions; ++direction) {
    if (level.first_gate(direction) == 0) {
      gates.reset();
      gates = group_gates(level, level.group_of(direction));
    }
    // Only now, when the windows are gone.
    output = output.defined() ? output : allocate_output(level);
    at::Tensor checkpoints;
    if (training) {
      checkpoints = allocate({checkpoint_size(level.layout, output, level.units()).expect_int()},
                             gates, at::toOpMathType(level.dtype));
      level.checkpoints[direction] = checkpoints;
      level.gates[level.group_of(direction)] = gates;
    }
    scan_direction(level, direction, gates, checkpoints, states, side_of(level, direction, output),
                   ScanPass::Forward);
  }
  return output;
}

void portable_backward(const Level& level, const at::Tensor& output_grad, const States& states,
                       const Wanted& wanted, Grads& grads) {
  for (int group = 0; group < level.groups(); ++group) {
    const at::Tensor gate_grads = allocate_gate_grads(level, group);
    for (int direction = group * level.group_size; level.group_of(direction) == group;
         ++direction) {
      const at::Tensor own = gates_of(level, direction, gate_grads);
      const at::Tensor sums =
          scan_direction(level, direction, level.gates[group], level.checkpoints[direction], states,
                         side_of(level, direction, output_grad),
                         wanted.biases ? ScanPass::BackwardWithBias : ScanPass::Backward, own);
      if (wanted.biases) {
        grads.biases[direction] = backend_of(own)->sum_rows(sums.defined() ? sums : as_rows(own));
      }
    }
    add_product_grads(level, group, gate_grads, wanted, grads);
  }
}

void fused_backward(const Level& level, const at::Tensor& output_grad, const States& states,
                    const Wanted& wanted, Grads& grads) {
  PerDirection<at::Tensor> gate_grads;
  for (int group = 0; group < level.groups(); ++group) {
    gate_grads[group] = allocate_gate_grads(level, group);
  }
  const Backend& backend = *backend_of(level.input);
  const at::Tensor sums =
      backend.backward_at_once(level, states, output_grad, gate_grads, wanted.biases);
  const at::Tensor biases = wanted.biases ? backend.sum_rows(sums) : sums;
  for (int direction = 0; wanted.biases && direction < level.directions; ++direction) {
    grads.biases[direction] = part(biases, 0, direction * level.gate_rows, level.gate_rows);
  }
  for (int group = 0; group < level.groups(); ++group) {
    add_product_grads(level, group, std::exchange(gate_grads[group], {}), wanted, grads);
  }
}

}  // namespace

void* States::of(const at::Tensor& all, int direction) const {
  if (!all.defined()) {
    return nullptr;
  }
  const std::int64_t sequence = (row + direction) * all.size(1) + first_sequence;
  return address(all, sequence * all.size(2));
}

at::Tensor forward(Level& level, const States& states, bool training) {
  if (level.path == Path::Portable) {
    return !training && suits_pieces(level) ? forward_in_pieces(level, states)
                                            : portable_forward(level, states, training);
  }
  at::Tensor output = allocate_output(level);
  level.checkpoints[0] = backend_of(output)->forward_at_once(level, states, output, training);
  return output;
}

void backward(const Level& level, const at::Tensor& output_grad, const States& states,
              const Wanted& wanted, Grads& grads) {
  (level.path == Path::Portable ? portable_backward : fused_backward)(level, output_grad, states,
                                                                      wanted, grads);
  if (wanted.input) {
    grads.input = steps_of(part(grads.input, 1, 0, level.features), level.input);
  }
}

}  // namespace torchqrnn::ops::direct
