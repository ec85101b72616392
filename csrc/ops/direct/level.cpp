#include "ops/direct/level.h"

#include <ATen/OpMathType.h>

#include "ops/direct/products.h"

namespace torchqrnn::ops::direct {
namespace {

/// A direction's gates, or their gradients, out of its group's matrix.
at::Tensor gates_of(const Level& level, int direction, const at::Tensor& matrix) {
  return steps_of(part(matrix, 1, level.first_gate(direction), level.gate_rows), level.input);
}

/// Runs either pass of a direction's scan. `joined` is the level's output, or its gradient.
at::Tensor scan_direction(const Level& level, int direction, const at::Tensor& gates,
                          const at::Tensor& checkpoints, const States& states,
                          const at::Tensor& joined, ScanPass pass,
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
      {.x = gates_of(level, direction, gates), .mask = if_defined(level.masks[direction])},
      part(joined, 2, direction * level.units(), level.units()), level.pooling.scan_options(),
      pass);
}

at::Tensor allocate_output(const Level& level) {
  const at::Tensor& input = level.input;
  return allocate({input.size(0), input.size(1), level.directions * level.units()}, input);
}

/// How many steps of plain rows the CPU takes at a time in inference, or 0. Gates of this size stay
/// in the cache and in the allocator, where larger ones would be mapped afresh for every call.
std::int64_t steps_per_piece(const Level& level) {
  constexpr std::int64_t kPieceBytes = 12 << 20;
  constexpr std::int64_t kRowsForAGoodProduct = 1024;
  if (!level.input.is_cpu() || level.window > 1 || !level.layout.is_whole_and_time_first() ||
      level.masks[0].defined()) {
    return 0;
  }
  const std::int64_t rows =
      std::max(kPieceBytes / (level.gate_rows * level.input.element_size()), kRowsForAGoodProduct);
  return level.rows() >= 2 * rows ? kernels::ceil_div(rows, level.input.size(1)) : 0;
}

at::Tensor forward_in_pieces(const Level& level, const States& states, std::int64_t piece_steps) {
  at::Tensor output = allocate_output(level);
  const std::int64_t steps = output.size(0);
  Level piece = level;
  for (int direction = 0; direction < level.directions; ++direction) {
    for (std::int64_t done = 0; done < steps; done += piece_steps) {
      const std::int64_t count = std::min(piece_steps, steps - done);
      const std::int64_t first = level.reverse[direction] ? steps - done - count : done;
      piece.input = part(level.input, 0, first, count);
      const States own{done == 0 ? states.entering : states.leaving,
                       states.leaving,
                       states.last_outputs,
                       states.row,
                       {}};
      scan_direction(piece, direction, group_gates(piece, direction), {}, own,
                     part(output, 0, first, count), ScanPass::Forward);
    }
  }
  return output;
}

at::Tensor portable_forward(Level& level, const States& states, bool training) {
  if (const std::int64_t steps = training ? 0 : steps_per_piece(level); steps > 0) {
    return forward_in_pieces(level, states, steps);
  }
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
    scan_direction(level, direction, gates, checkpoints, states, output, ScanPass::Forward);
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
      const at::Tensor sums = scan_direction(
          level, direction, level.gates[group], level.checkpoints[direction], states, output_grad,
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
  return all.defined() ? static_cast<char*>(address(all)) +
                             (row + direction) * all.size(1) * all.size(2) * all.element_size()
                       : nullptr;
}

at::Tensor forward(Level& level, const States& states, bool training) {
  if (level.path == Path::Portable) {
    return portable_forward(level, states, training);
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
