#include "ops/levels/scans.h"

#include "ops/levels/operands.h"

namespace torchqrnn::ops::levels {
namespace {

/// One stage of one direction. In backward, `output` is its gradient.
struct StageScan {
  const Level& level;
  int stage;
  int direction;
  const States& states;
  const at::Tensor& gates;
  const at::Tensor& output;

  at::Tensor launch(ScanKernel kernel, kernels::ScanArgs args, ScanPass pass,
                    const at::Tensor& entering) const {
    const at::Tensor& checkpoints = level.stages[stage].checkpoints;
    args.checkpoints = address(checkpoints, checkpoints.numel() / level.directions * direction);
    describe_bias_terms(args.biases, level, direction);
    args.first_cells = states.of(states.first_cells, direction);
    args.carry_in = states.of(entering, direction);
    args.carry_out = states.of(states.leaving, direction);
    args.last_output = states.of(states.last_outputs, direction);
    return launch_scan(kernel, args, level.layout_of(direction),
                       {.x = gates_of(level, stage, direction, gates),
                        .mask = if_defined(level.stages[stage].masks[direction])},
                       output, level.scan_options(stage), pass);
  }

  bool turns() const { return level.kind->rules[stage].turns; }

  /// A relay's `decay` and `leaving`.
  std::pair<at::Tensor, at::Tensor> summary(const kernels::ScanArgs& args, ScanPass pass) const {
    const Backend& backend = backend_of(gates);
    const at::Tensor result = states.row_of(states.leaving, direction);
    if (backend.summarize != nullptr) {
      const at::Tensor rows = launch(backend.summarize, args, pass, states.entering);
      return {part(rows[0], 2, 0, result.size(2)), part(rows[1], 2, 0, result.size(2))};
    }
    // Beside so large a start, the rounding of the rest does not show in the decay.
    constexpr double kLarge = 0x1p60;
    launch(run_scan_kernel, args, pass, states.entering);
    const at::Tensor leaving = result.clone();
    at::Tensor start = result.new_full(states.entering.sizes(), kLarge);
    if (turns()) {
      start.slice(2, 1, std::nullopt, 2).zero_();
    }
    launch(run_scan_kernel, args, pass, start);
    return {result.sub(leaving).div_(kLarge).clamp_(turns() ? -1 : 0, 1), leaving};
  }

  at::Tensor run(const kernels::ScanArgs& args, ScanPass pass, const at::Tensor& tap_grad) const {
    if (states.relay != nullptr) {
      const auto [decay, leaving] = summary(args, pass);
      states.row_of(states.entering, direction)
          .add_(states.relay->incoming(decay, tap_grad.defined() ? leaving.add(tap_grad) : leaving,
                                       level.reverse[direction], pass != ScanPass::Forward,
                                       turns()));
    }
    return launch(run_scan_kernel, args, pass, states.entering);
  }
};

}  // namespace

void scan_forward(const Level& level, int stage, int direction, const States& states,
                  const at::Tensor& gates, const at::Tensor& output) {
  StageScan{level, stage, direction, states, gates, output}.run({}, ScanPass::Forward, {});
}

at::Tensor scan_backward(const Level& level, int stage, int direction, const States& states,
                         const at::Tensor& output_grad, const at::Tensor& gate_grads,
                         bool with_bias, const at::Tensor& tap_grad) {
  const at::Tensor own = gates_of(level, stage, direction, gate_grads);
  kernels::ScanArgs args;
  describe_gates(args.gate_grads, level.layout_of(direction), own, std::nullopt,
                 level.kind->rules[stage]);
  const at::Tensor& gates = level.gates[level.group_of(direction)];
  const bool sums_all = with_bias && !level.conditions[direction].defined();
  const at::Tensor sums = StageScan{level, stage, direction, states, gates, output_grad}.run(
      args, sums_all ? ScanPass::BackwardWithBias : ScanPass::Backward, tap_grad);
  if (sums.defined()) {
    return backend_of(own).sum_rows(sums);
  }
  if (sums_all) {
    const at::Tensor bias = backend_of(own).sum_rows(as_rows(own));
    return level.kind->rules[stage].turns
               ? bias.mul_(level.kind->bias_factors({level.stages[0].units}, bias))
               : bias;
  }
  return with_bias ? own.sum(level.layout.time_dim()) : at::Tensor();
}

}  // namespace torchqrnn::ops::levels
