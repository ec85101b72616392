#include "ops/scan/backend.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>

namespace torchqrnn::ops {
namespace {

at::Tensor empty_as(const at::Tensor& like, c10::SymIntArrayRef shape, at::ScalarType dtype) {
  return at::empty_symint(shape, like.options().dtype(dtype));
}

/// Treats the batch as one wide sequence where memory allows, so an odd H loses nothing.
void merge_batch(ScanArgs& args) {
  const auto merges = [&](const Strided& array) { return array.batch == args.units * array.unit; };
  if (args.lengths == nullptr && merges(args.output) && merges(args.mask) &&
      std::all_of(std::begin(args.gates), std::end(args.gates), merges) &&
      std::all_of(std::begin(args.gate_grads), std::end(args.gate_grads), merges)) {
    args.units *= std::exchange(args.batch, 1);
    args.output.batch = args.mask.batch = 0;
    for (int gate = 0; gate < kMaxGates; ++gate) {
      args.gates[gate].batch = args.gate_grads[gate].batch = 0;
    }
  }
}

void describe_gates(Strided (&gates)[kMaxGates], const at::Tensor& x, const OptionalTensor& f,
                    const ScanOptions& options) {
  const int count = gate_count(options.rule);
  for (int gate = 0; gate < count; ++gate) {
    gates[gate] = is_pooling(options.rule)
                      ? strided(x, options.batch_first, options.reverse, gate * x.size(2) / count)
                      : strided(gate == 0 ? x : *f, options.batch_first, options.reverse);
  }
}

/// Completes `args` with what both directions share, and runs the kernel.
void launch(ScanArgs& args, const ScanInputs& inputs, const at::Tensor& output,
            const ScanOptions& options, bool backward, ScanKernel kernel) {
  const at::Tensor lengths = contiguous_if_given(inputs.lengths);
  static_cast<Sequences&>(args) =
      sequences(output, output.size(2), lengths, options.batch_first, options.reverse);
  if (args.channels() == 0) {
    return;
  }
  describe_gates(args.gates, inputs.x, inputs.f, options);
  args.output = strided(output, options.batch_first, options.reverse);
  args.mask = strided(inputs.mask.value_or(at::Tensor()), options.batch_first, options.reverse);
  args.gate_scale = options.gate_scale;
  args.inverse_gate_scale = options.gate_scale > 0 ? 1 / options.gate_scale : 0;
  args.forget_sign = options.lstm_sign ? -1 : 1;
  merge_batch(args);
  kernel(args, options.rule, backward, inputs.x);
}

}  // namespace

ScanOutputs run_scan_forward(const ScanInputs& inputs, const ScanOptions& options,
                             bool keep_checkpoints, ScanKernel kernel) {
  const c10::SymInt units = check_scan(inputs, options);
  const at::Tensor& x = inputs.x;
  const at::ScalarType cell_type = at::toOpMathType(x.scalar_type());
  const std::array<c10::SymInt, 3> state_shape{is_pooling(options.rule) ? 1 : 0,
                                               x.sym_size(batch_dim(options.batch_first)), units};
  at::Tensor output = empty_as(x, {x.sym_size(0), x.sym_size(1), units}, x.scalar_type());
  at::Tensor last_cell = empty_as(x, state_shape, cell_type);
  at::Tensor last_output = empty_as(x, state_shape, x.scalar_type());
  at::Tensor checkpoints =
      empty_as(x, {keep_checkpoints ? checkpoint_size(inputs, options) : 0}, cell_type);
  if (kernel != nullptr) {
    const at::Tensor cell = contiguous_if_given(inputs.cell);
    ScanArgs args;
    args.carry_in = address(cell);
    args.carry_out = address(last_cell);
    args.last_output = address(last_output);
    args.checkpoints = address(checkpoints);
    launch(args, inputs, output, options, false, kernel);
  }
  return {std::move(output), std::move(last_cell), std::move(last_output), std::move(checkpoints)};
}

ScanGrads run_scan_backward(const ScanOutputGrads& grads, const ScanInputs& inputs,
                            const at::Tensor& checkpoints, const ScanOptions& options,
                            ScanKernel kernel) {
  const c10::SymInt units = check_scan(inputs, options);
  TORCH_CHECK(options.rule != Rule::Additive, "the additive rule has no fused backward");
  const at::Tensor& x = inputs.x;
  const at::ScalarType dtype = x.scalar_type();
  const at::ScalarType cell_type = at::toOpMathType(dtype);
  const std::array<c10::SymInt, 3> state_shape{1, x.sym_size(batch_dim(options.batch_first)),
                                               units};
  check_tensor("grad_output", grads.output, {x.sym_size(0), x.sym_size(1), units}, dtype, x);
  check_tensor("checkpoints", checkpoints, {checkpoint_size(inputs, options)}, cell_type, x);
  if (is_given(grads.last_cell)) {
    check_tensor("grad_last_cell", *grads.last_cell, state_shape, cell_type, x);
  }
  if (is_given(grads.last_output)) {
    TORCH_CHECK(is_pooling(options.rule), "only pooling has a last output");
    check_tensor("grad_last_output", *grads.last_output, state_shape, dtype, x);
  }

  at::Tensor grad_x = empty_as(x, x.sym_sizes(), dtype);
  at::Tensor grad_f =
      is_pooling(options.rule) ? empty_as(x, {0}, dtype) : empty_as(x, x.sym_sizes(), dtype);
  at::Tensor grad_cell = empty_as(x, state_shape, cell_type);
  if (kernel != nullptr) {
    const at::Tensor grad_last_cell = contiguous_if_given(grads.last_cell);
    const at::Tensor grad_last_output = contiguous_if_given(grads.last_output);
    const at::Tensor dense_checkpoints = checkpoints.contiguous();
    ScanArgs args;
    describe_gates(args.gate_grads, grad_x, grad_f, options);
    args.carry_in = address(grad_last_cell);
    args.carry_out = address(grad_cell);
    args.last_output = address(grad_last_output);
    args.checkpoints = address(dense_checkpoints);
    launch(args, inputs, grads.output, options, true, kernel);
  }
  return {std::move(grad_x), std::move(grad_f), std::move(grad_cell)};
}

TORCH_LIBRARY_IMPL(torchqrnn, Meta, library) {
  register_scan<nullptr>(library);
}

}  // namespace torchqrnn::ops
