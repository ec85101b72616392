// The fused path on the CPU: it describes each direction to the kernel in kernels/cpu/layer.cpp.
#include "ops/levels/paths.h"

namespace torchqrnn::ops::levels {
namespace {

namespace cpu = kernels::cpu;

void gemm_on_tensors(const cpu::GemmArgs& args, at::ScalarType dtype) {
  const auto tensor = [&](const cpu::Matrix& matrix) {
    return at::from_blob(matrix.data, {matrix.rows, matrix.columns}, {matrix.row_stride, 1}, dtype);
  };
  const at::Tensor output = tensor(args.output);
  const at::Tensor bias = args.accumulates ? at::Tensor() : tensor({args.bias, 1, args.right.rows});
  backend_of(output).gemm({tensor(args.left), tensor(args.right), bias, false, args.accumulates},
                          output);
}

}  // namespace

at::Tensor Forward::fused_on_cpu() const {
  RECORD_FUNCTION("torchqrnn::fused_cpu_forward", c10::ArrayRef<const c10::IValue>());
  at::Tensor output = allocate_output();
  for (int direction = 0; direction < level.directions; ++direction) {
    const SequenceLayout layout = level.layout_of(direction);
    const KernelLayout steps(layout, operands.input);
    const std::size_t layer = level.layer(direction);
    cpu::LayerArgs args{{steps.sequences, level.window, strided(operands.input, layout),
                         strided(operands.histories[direction], {})},
                        level.kind->stages,
                        level.gate_scale,
                        level.scan_options(0).forget_sign()};
    describe_bias_terms(args.biases, direction);
    for (int stage = 0; stage < level.kind->stages; ++stage) {
      const States& state = states[stage];
      const bool is_output = stage == level.last_stage() || level.kind->is_gru;
      args.stages[stage] = {
          level.kind->rules[stage],
          level.units[stage],
          cpu_matrix((stage == 0 ? operands.weights : operands.cell_weights)[direction]),
          static_cast<const float*>(address(operands.coefficients[stage][direction])),
          strided(is_output ? level.output_part(output, direction, stage) : at::Tensor(), layout),
          state.address_in(state.entering, layer),
          state.address_in(state.leaving, layer),
          state.address_in(state.last_outputs, layer)};
    }
    if (args.stages[0].coefficients == nullptr &&
        !prefers_own_cpu_gemm(level.dtype, operands.tokens())) {
      args.library_gemm = [&](const cpu::GemmArgs& gemm) { gemm_on_tensors(gemm, level.dtype); };
    }
    cpu::fused_layer(args, element_of(output));
  }
  return output;
}

}  // namespace torchqrnn::ops::levels
