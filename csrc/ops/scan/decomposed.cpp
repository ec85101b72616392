#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "ops/scan/recurrence.h"
#include "ops/scan/scan.h"
#include "ops/sequence/lengths.h"

namespace torchqrnn::ops {

ScanOutputs decomposed_scan(const ScanInputs& inputs, const ScanOptions& options,
                            bool keep_checkpoints) {
  const c10::SymInt units = check_scan(inputs, options);
  const at::ScalarType dtype = inputs.x.scalar_type();
  const auto working = [&](const at::Tensor& tensor) {
    return transpose_if(options.batch_first, tensor).to(at::toOpMathType(dtype));
  };
  // Always a copy: the caller may change it in place, and the recurrence keeps its own result.
  const auto finished = [&](const at::Tensor& tensor) {
    return transpose_if(options.batch_first, tensor).to(dtype).clone(at::MemoryFormat::Contiguous);
  };
  const at::Tensor x = zero_padding(working(inputs.x), inputs.lengths);
  const std::array<c10::SymInt, 3> state_shape{1, x.sym_size(1), units};
  const at::Tensor first = is_given(inputs.cell) ? inputs.cell->reshape_symint(state_shape)
                                                 : x.new_zeros_symint(state_shape);
  const at::Tensor checkpoints =
      x.new_zeros_symint({keep_checkpoints ? checkpoint_size(inputs, options) : 0});

  if (!is_pooling(options.rule)) {
    const at::Tensor f = working(*inputs.f);
    const at::Tensor cells =
        recurrence(f, options.rule == Rule::Additive ? x : f * x, first, options.reverse);
    const std::array<c10::SymInt, 3> none{0, x.sym_size(1), units};
    return {finished(cells), x.new_zeros_symint(none), inputs.x.new_zeros_symint(none),
            checkpoints};
  }

  const auto gate = [&](int index) { return x.narrow_symint(2, units * index, units); };
  const auto zoned = [&](const at::Tensor& raw) {
    at::Tensor share = zero_padding(raw.sigmoid() * options.gate_scale, inputs.lengths);
    return is_given(inputs.mask) ? share * working(*inputs.mask) : share;
  };
  const at::Tensor f = zoned(options.lstm_sign ? -gate(1) : gate(1));
  const at::Tensor z_weight = options.rule == Rule::IFO ? zoned(gate(3)) : f;
  const at::Tensor cells = recurrence(f, z_weight * gate(0).tanh(), first, options.reverse);
  const at::Tensor output =
      zero_padding(options.rule == Rule::F ? cells : gate(2).sigmoid() * cells, inputs.lengths);
  // Padding leaves the cell alone, so the last cell needs no lengths.
  return {
      finished(output), last_step(cells, first, std::nullopt, options.reverse),
      last_step(output, x.new_zeros_symint(state_shape), inputs.lengths, options.reverse).to(dtype),
      checkpoints};
}

}  // namespace torchqrnn::ops
