#include "ops/scan/backend.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>

#include "kernels/cpu/kernels.h"
#include "ops/common/dispatch.h"

namespace torchqrnn::ops {
namespace {

using kernels::kMaxGates;
using kernels::ScanArgs;
using kernels::Strided;

at::Tensor empty_as(const at::Tensor& like, c10::SymIntArrayRef shape, at::ScalarType dtype) {
  return at::empty_symint(shape, like.options().dtype(dtype));
}

/// Treats the batch as one wide sequence where memory allows, so an odd H loses nothing.
void merge_batch(ScanArgs& args) {
  const auto merges = [&](const Strided& array) { return array.batch == args.units * array.unit; };
  if (args.lengths == nullptr && !args.has_cuts() && merges(args.output) && merges(args.mask) &&
      std::all_of(std::begin(args.gates), std::end(args.gates), merges) &&
      std::all_of(std::begin(args.gate_grads), std::end(args.gate_grads), merges)) {
    args.units *= std::exchange(args.batch, 1);
    args.output.batch = args.mask.batch = 0;
    for (int gate = 0; gate < kMaxGates; ++gate) {
      args.gates[gate].batch = args.gate_grads[gate].batch = 0;
    }
  }
}

ScanOutputs run_scan_forward(const SequenceLayout& layout, const ScanInputs& inputs,
                             const ScanOptions& options, bool keep_checkpoints) {
  const c10::SymInt units = check_scan(layout, inputs, options);
  const at::Tensor& x = inputs.x;
  const at::ScalarType cell_type = at::toOpMathType(x.scalar_type());
  const std::array<c10::SymInt, 3> state_shape{options.rule.is_pooling ? 1 : 0, layout.sequences(x),
                                               units};
  at::Tensor output = empty_as(x, {x.sym_size(0), x.sym_size(1), units}, x.scalar_type());
  at::Tensor last_cell = empty_as(x, state_shape, cell_type);
  at::Tensor last_output = empty_as(x, state_shape, x.scalar_type());
  at::Tensor checkpoints = empty_as(
      x, {keep_checkpoints ? checkpoint_size(layout, x, options.rule, units) : 0}, cell_type);
  if (!x.is_meta()) {
    const at::Tensor cell = contiguous_if_given(inputs.cell);
    ScanArgs args;
    args.carry_in = args.first_cells = address(cell);
    args.carry_out = address(last_cell);
    args.last_output = address(last_output);
    args.checkpoints = address(checkpoints);
    launch_scan(run_scan_kernel, args, layout, inputs, output, options, ScanPass::Forward);
  }
  return {std::move(output), std::move(last_cell), std::move(last_output), std::move(checkpoints)};
}

ScanGrads run_scan_backward(const SequenceLayout& layout, const ScanOutputGrads& grads,
                            const ScanInputs& inputs, const at::Tensor& checkpoints,
                            const ScanOptions& options) {
  const c10::SymInt units = check_scan(layout, inputs, options);
  TORCH_CHECK(options.rule.has_backward, "the ", options.rule.name, " rule has no fused backward");
  const at::Tensor& x = inputs.x;
  const at::ScalarType dtype = x.scalar_type();
  const at::ScalarType cell_type = at::toOpMathType(dtype);
  const std::array<c10::SymInt, 3> state_shape{1, layout.sequences(x), units};
  check_tensor("grad_output", grads.output, {x.sym_size(0), x.sym_size(1), units}, dtype, x);
  check_tensor("checkpoints", checkpoints, {checkpoint_size(layout, x, options.rule, units)},
               cell_type, x);
  if (is_given(grads.last_cell)) {
    check_tensor("grad_last_cell", *grads.last_cell, state_shape, cell_type, x);
  }
  if (is_given(grads.last_output)) {
    TORCH_CHECK(options.rule.is_pooling, "only pooling has a last output");
    check_tensor("grad_last_output", *grads.last_output, state_shape, dtype, x);
  }

  at::Tensor grad_x = empty_as(x, x.sym_sizes(), dtype);
  at::Tensor grad_f =
      options.rule.is_pooling ? empty_as(x, {0}, dtype) : empty_as(x, x.sym_sizes(), dtype);
  at::Tensor grad_cell = empty_as(x, state_shape, cell_type);
  if (!x.is_meta()) {
    const at::Tensor cell = contiguous_if_given(inputs.cell);
    const at::Tensor grad_last_cell = contiguous_if_given(grads.last_cell);
    const at::Tensor grad_last_output = contiguous_if_given(grads.last_output);
    const at::Tensor dense_checkpoints = checkpoints.contiguous();
    ScanArgs args;
    describe_gates(args.gate_grads, layout, grad_x, grad_f, options.rule);
    args.first_cells = address(cell);
    args.carry_in = address(grad_last_cell);
    args.carry_out = address(grad_cell);
    args.last_output = address(grad_last_output);
    args.checkpoints = address(dense_checkpoints);
    launch_scan(run_scan_kernel, args, layout, inputs, grads.output, options, ScanPass::Backward);
  }
  return {std::move(grad_x), std::move(grad_f), std::move(grad_cell)};
}

}  // namespace

at::Tensor run_scan_kernel(const ScanArgs& args, const Rule& rule, ScanPass pass,
                           const at::Tensor& like) {
  if (like.is_cuda()) {
    return scan_on_cuda(args, rule, pass, like);
  }
  kernels::cpu::instruction_set().scan(args, rule, element_of(like), pass != ScanPass::Forward);
  return {};
}

void describe_gates(Strided (&gates)[kMaxGates], const SequenceLayout& layout, const at::Tensor& x,
                    const OptionalTensor& f, const Rule& rule) {
  for (int gate = 0; gate < rule.gates; ++gate) {
    gates[gate] = rule.is_pooling ? strided(x, layout, gate * x.size(2) / rule.gates)
                                  : strided(gate == 0 ? x : *f, layout);
  }
}

at::Tensor launch_scan(ScanKernel kernel, ScanArgs& args, const SequenceLayout& layout,
                       const ScanInputs& inputs, const at::Tensor& output,
                       const ScanOptions& options, ScanPass pass) {
  const KernelLayout steps(layout, output);
  static_cast<kernels::Sequences&>(args) = steps.sequences;
  if (args.count() * args.units == 0) {
    return {};
  }
  describe_gates(args.gates, layout, inputs.x, inputs.f, options.rule);
  args.output = strided(output, layout);
  args.mask = strided(inputs.mask.value_or(at::Tensor()), layout);
  args.gate_scale = options.gate_scale;
  args.inverse_gate_scale = options.inverse_gate_scale();
  args.forget_sign = options.forget_sign();
  args.spare = options.rule.channels(args.units) - args.units;
  if (options.rule.cell_units == 1) {
    merge_batch(args);
  }
  return kernel(args, options.rule, pass, inputs.x);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_kernel(library, "_sequence_scan", TORCH_FN(ScanOperator<run_scan_forward>::kernel));
  implement_kernel(library, "_sequence_scan_backward",
                   TORCH_FN(ScanBackwardOperator<run_scan_backward>::kernel));
}

}  // namespace torchqrnn::ops
