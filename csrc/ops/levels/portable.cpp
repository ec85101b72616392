// The portable path: for each stage, a GEMM and then a scan kernel. It runs everywhere.
#include "ops/levels/paths.h"

namespace torchqrnn::ops::levels {
namespace {

/// The scan of one stage of one direction.
struct StageScan {
  const LevelPass& pass;
  const Activations& activations;
  int direction;
  int stage;

  /// Returns this stage's gates, or their gradients, out of its group's matrix.
  at::Tensor gates_in(const at::Tensor& matrix) const {
    const Level& level = pass.level;
    return as_steps(subview(matrix, 1, level.first_gate(direction, stage), level.rows_of(stage)),
                    pass.operands.input);
  }

  /// In backward, `output` is its gradient, and `args` describes the gates' gradients.
  /// `window_grad` is any gradient that the first cell gets from outside the scan, which a relay
  /// must pass on too.
  at::Tensor run(kernels::ScanArgs args, ScanPass scan_pass, const at::Tensor& gates,
                 const at::Tensor& output, const at::Tensor& window_grad = {}) const {
    const Level& level = pass.level;
    const States& states = pass.states[stage];
    const std::size_t layer = level.layer(direction);
    const at::Tensor& checkpoints = activations.checkpoints[stage];
    args.checkpoints = address(checkpoints, checkpoints.numel() / level.directions * direction);
    pass.describe_bias_terms(args.biases, direction);
    args.first_cells = states.address_in(states.first_cells, layer);
    args.carry_in = states.address_in(states.entering, layer);
    args.carry_out = states.address_in(states.leaving, layer);
    args.last_output = states.address_in(states.last_outputs, layer);
    const ScanInputs inputs{.x = gates_in(gates),
                            .mask = if_defined(pass.operands.zoneout_masks[stage][direction])};
    const auto launch = [&](bool summarizes) {
      return launch_scan(args, level.layout_of(direction), inputs, output,
                         level.scan_options(stage), scan_pass, summarizes);
    };
    if (states.relay != nullptr) {
      // A first pass over the gates finds this piece's affine map, and the ranks exchange those.
      const at::Tensor map = launch(/*summarizes=*/true).slice(3, 0, level.units[stage]);
      subview(states.entering, 0, layer, 1)
          .add_(states.relay->incoming(map[0],
                                       window_grad.defined() ? map[1] + window_grad : map[1],
                                       level.reverse[direction], scan_pass != ScanPass::Forward,
                                       level.kind->rules[stage].turns));
    }
    return launch(/*summarizes=*/false);
  }
};

/// Fills a stage's columns of `gate_grads`. Returns the gradient of its bias, if that is wanted.
at::Tensor scan_backward(const Backward& pass, int direction, int stage,
                         const at::Tensor& output_grad, const at::Tensor& gate_grads) {
  const Level& level = pass.level;
  const Rule& rule = level.kind->rules[stage];
  const StageScan scan{pass, pass.activations, direction, stage};
  const at::Tensor stage_grads = scan.gates_in(gate_grads);
  kernels::ScanArgs args;
  describe_gates(args.gate_grads, level.layout_of(direction), stage_grads, std::nullopt, rule);
  const at::Tensor partial_sums =
      scan.run(args, pass.wanted.biases ? ScanPass::BackwardWithBias : ScanPass::Backward,
               pass.activations.gates[level.group_of(direction)], output_grad,
               pass.grads.first_cells[direction]);
  if (!pass.wanted.biases) {
    return {};
  }
  if (partial_sums.defined()) {
    return backend_of(gate_grads).sum_rows(partial_sums);
  }
  const at::Tensor bias = backend_of(gate_grads).sum_rows(as_matrix(stage_grads));
  return rule.turns ? bias.mul_(level.kind->bias_factors({level.units[0]}, bias)) : bias;
}

/// Runs a direction's scans, and the GEMM between them, from its group's gates to the output.
void scan_forward(const Forward& pass, int direction, const at::Tensor& gates,
                  const at::Tensor& output) {
  const Level& level = pass.level;
  const auto scan_into = [&](int stage, const at::Tensor& target) {
    StageScan{pass, pass.activations, direction, stage}.run({}, ScanPass::Forward, gates, target);
  };
  if (level.has_two_stages()) {
    scan_into(0, pass.allocate_cells(direction));
    if (pass.states[0].relay != nullptr) {
      // The relay has changed the first cell, which the second stage's window reads too.
      const at::Tensor first = subview(pass.states[0].entering, 0, level.layer(direction), 1);
      at::Tensor& padded = pass.activations.first_cells[direction];
      padded = allocate({1, first.size(1), level.padded_cells}, gates);
      backend_of(first).copy(Copy{first, padded});
    }
    pass.add_cell_gemm(direction, gates);
    pass.output_cells(direction, output);
  }
  scan_into(level.last_stage(), level.output_part(output, direction, level.last_stage()));
}

}  // namespace

at::Tensor Forward::portable() const {
  RECORD_FUNCTION("torchqrnn::portable_forward", c10::ArrayRef<const c10::IValue>());
  at::Tensor output;
  for (int group = 0; group < level.groups(); ++group) {
    const at::Tensor gates = input_gemm(group).forward();
    // The output is allocated after the im2col buffer is freed, to lower peak memory.
    output = output.defined() ? output : allocate_output();
    for (int direction = group * level.group_size; level.group_of(direction) == group;
         ++direction) {
      scan_forward(*this, direction, gates, output);
      if (!level.training) {
        activations.cells[direction].reset();
      }
    }
    activations.gates[group] = level.training ? gates : at::Tensor();
  }
  return output;
}

void Backward::portable(at::Tensor output_grad) const {
  RECORD_FUNCTION("torchqrnn::portable_backward", c10::ArrayRef<const c10::IValue>());
  const int last = level.last_stage();
  for (int group = 0; group < level.groups(); ++group) {
    const at::Tensor gate_grads = allocate_gate_grads(group);
    for (int direction = group * level.group_size; level.group_of(direction) == group;
         ++direction) {
      at::Tensor& bias = grads.biases[direction];
      bias = scan_backward(*this, direction, last, level.output_part(output_grad, direction, last),
                           gate_grads);
      if (level.has_two_stages()) {
        const at::Tensor of_first_stage = scan_backward(
            *this, direction, 0, find_cell_grads(direction, gate_grads, output_grad), gate_grads);
        bias = wanted.biases ? at::cat({of_first_stage, bias}) : bias;
      }
    }
    if (group + 1 == level.groups()) {
      output_grad.reset();
    }
    if (!level.borrows_weight_grads) {
      find_weight_grads(group, gate_grads);
    } else if constexpr (kWithCuda) {
      borrow_weight_grads(gate_grads);
    }
    add_input_grad(group, gate_grads);
  }
}

}  // namespace torchqrnn::ops::levels
