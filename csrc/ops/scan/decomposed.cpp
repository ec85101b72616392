#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/ones.h>

#include "ops/scan/recurrence.h"
#include "ops/scan/scan.h"
#include "ops/sequence/steps.h"

namespace torchqrnn::ops {
namespace {

using TensorGates = kernels::Gates<at::Tensor>;

/// Lets a rule activate all steps at once.
struct TensorMath {
  static at::Tensor one() { return at::ones({}); }
  static at::Tensor tanh(const at::Tensor& x) { return x.tanh(); }
  static at::Tensor sigmoid(const at::Tensor& x) { return x.sigmoid(); }
  static at::Tensor sigmoid(const at::Tensor& x, const at::Tensor& factor) {
    return (x * factor).sigmoid();
  }
};

/// `x`, `f` and `mask` have time first.
TensorGates activate_all(const SequenceLayout& layout, const ScanInputs& inputs,
                         const ScanOptions& options, const c10::SymInt& units) {
  const Rule& rule = options.rule;
  const at::Tensor x = zero_padding(layout, inputs.x);
  std::array<at::Tensor, kernels::kMaxGates> raw{x, inputs.f.value_or(at::Tensor())};
  for (int gate = 0; rule.is_pooling && gate < rule.gates; ++gate) {
    raw[gate] = x.narrow_symint(2, units * gate, units);
  }
  const at::Tensor everywhere =
      x.new_full({}, options.gate_scale).expand_symint({x.sym_size(0), x.sym_size(1), 1});
  const at::Tensor scale =
      zero_padding(layout, is_given(inputs.mask) ? everywhere * *inputs.mask : everywhere);
  TensorGates gates;
  Rules::with(rule, [&]<typename R>() {
    gates =
        R::template activate<TensorMath>(raw.data(), scale, x.new_full({}, options.forget_sign()));
  });
  return gates;
}

/// c = drive + (1 − f)·c for each sequence, from its `first` cell.
at::Tensor run_cells(const SequenceLayout& layout, const at::Tensor& stored_f,
                     const at::Tensor& stored_drive, const at::Tensor& first) {
  const Timeline line(layout, stored_f);
  const OptionalTensor resets = line.resets();
  if (!layout.is_ragged()) {
    return recurrence(stored_f, stored_drive, first, resets, layout.reverse);
  }
  // Each sequence starts from zero, and takes in its first cell along with its first step.
  const at::Tensor f = line.ordered(stored_f);
  at::Tensor opens = line.steps_taken() == 0;
  if (resets && !layout.reverse) {
    opens = opens.logical_and(resets->logical_not());
  }
  const at::Tensor entering =
      first.transpose(0, 1).index_select(0, line.owners().squeeze(1)).where(opens.unsqueeze(2), 0);
  const at::Tensor drive = line.ordered(stored_drive) + (entering - f * entering);
  return line.stored(recurrence(f, drive, f.new_zeros_symint({1, 1, f.sym_size(2)}),
                                resets ? line.starts().logical_or(*resets) : line.starts(),
                                layout.reverse));
}

}  // namespace

ScanOutputs decomposed_scan(const SequenceLayout& layout, const ScanInputs& inputs,
                            const ScanOptions& options, bool keep_checkpoints) {
  const c10::SymInt units = check_scan(layout, inputs, options);
  const at::ScalarType dtype = inputs.x.scalar_type();
  const auto working = [&](const OptionalTensor& tensor) -> OptionalTensor {
    return is_given(tensor) ? layout.swap(*tensor).to(at::toOpMathType(dtype)) : tensor;
  };
  // Always a copy: the caller may change it in place, and the recurrence keeps its own result.
  const auto finished = [&](const at::Tensor& tensor) {
    return layout.swap(tensor).to(dtype).clone(at::MemoryFormat::Contiguous);
  };
  const at::Tensor x = *working(inputs.x);
  const std::array<c10::SymInt, 3> state_shape{1, layout.sequences(inputs.x), units};
  const at::Tensor first = is_given(inputs.cell) ? inputs.cell->reshape_symint(state_shape)
                                                 : x.new_zeros_symint(state_shape);
  const at::Tensor checkpoints =
      x.new_zeros_symint({keep_checkpoints ? checkpoint_size(layout, inputs.x, units) : 0});

  const TensorGates gates = activate_all(
      layout, {.x = x, .f = working(inputs.f), .mask = working(inputs.mask)}, options, units);
  const at::Tensor cells = run_cells(layout, gates.f, gates.i * gates.z, first);
  if (!options.rule.is_pooling) {
    const std::array<c10::SymInt, 3> none{0, x.sym_size(1), units};
    return {finished(cells), x.new_zeros_symint(none), inputs.x.new_zeros_symint(none),
            checkpoints};
  }
  const at::Tensor output = zero_padding(layout, gates.o.defined() ? gates.o * cells : cells);
  return {finished(output), unless_empty(layout, last_step(layout, cells, first), first),
          last_step(layout, output, x.new_zeros_symint(state_shape)).to(dtype), checkpoints};
}

}  // namespace torchqrnn::ops
