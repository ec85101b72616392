#include "ops/direct/scans.h"

#include <ATen/OpMathType.h>

namespace torchqrnn::ops::direct {
namespace {

/// In backward, `output` is its gradient.
at::Tensor run_scan(kernels::ScanArgs& args, const Level& level, int stage, int direction,
                    const States& states, const at::Tensor& gates, const at::Tensor& output,
                    ScanPass pass) {
  args.first_cells = states.of(states.first_cells, direction);
  args.carry_in = states.of(states.entering, direction);
  args.carry_out = states.of(states.leaving, direction);
  args.last_output = states.of(states.last_outputs, direction);
  return launch_scan(backend_of(gates)->scan, args, level.layout_of(direction),
                     {.x = gates_of(level, stage, direction, gates),
                      .mask = if_defined(level.stages[stage].masks[direction])},
                     output, level.pooling.scan_options(), pass);
}

}  // namespace

at::Tensor scan_forward(const Level& level, int stage, int direction, const States& states,
                        const at::Tensor& gates, const at::Tensor& output, bool training) {
  at::Tensor checkpoints;
  if (training) {
    checkpoints = allocate({checkpoint_size(level.layout, output, output.size(2)).expect_int()},
                           gates, at::toOpMathType(level.dtype));
  }
  kernels::ScanArgs args;
  args.checkpoints = address(checkpoints);
  run_scan(args, level, stage, direction, states, gates, output, ScanPass::Forward);
  return checkpoints;
}

at::Tensor scan_backward(const Level& level, int stage, int direction, const States& states,
                         const at::Tensor& output_grad, const at::Tensor& gate_grads,
                         bool with_bias) {
  const at::Tensor own = gates_of(level, stage, direction, gate_grads);
  kernels::ScanArgs args;
  describe_gates(args.gate_grads, level.layout_of(direction), own, std::nullopt,
                 level.pooling.rule);
  args.checkpoints = address(level.stages[stage].checkpoints[direction]);
  const at::Tensor sums =
      run_scan(args, level, stage, direction, states, level.gates[level.group_of(direction)],
               output_grad, with_bias ? ScanPass::BackwardWithBias : ScanPass::Backward);
  return with_bias ? backend_of(own)->sum_rows(sums.defined() ? sums : as_rows(own)) : at::Tensor();
}

}  // namespace torchqrnn::ops::direct
