#include "ops/scan/scan.h"

#include <ATen/OpMathType.h>

#include "ops/common/dispatch.h"
#include "ops/common/modes.h"

namespace torchqrnn::ops {

Rule rule_numbered(std::int64_t number) {
  static constexpr auto kRules = Rules::all();
  TORCH_CHECK(number >= 0 && number < std::ssize(kRules), "rule must be in [0, ", kRules.size() - 1,
              "], got ", number);
  return kRules[number];
}

c10::SymInt check_scan(const SequenceLayout& layout, const ScanInputs& inputs,
                       const ScanOptions& options) {
  const at::Tensor& x = inputs.x;
  const Rule& rule = options.rule;
  check_sequence(rule.is_pooling ? "gates" : "x", x);
  check_probability("gate_scale", options.gate_scale);
  layout.check(x);
  TORCH_CHECK(rule.has_kernel(static_cast<int>(x.element_size()), false), "the ", rule.name,
              " rule takes float32 or float64");
  TORCH_CHECK(rule.takes_cuts || !layout.has_resets(), "the ", rule.name, " rule takes no resets");
  c10::SymInt units = x.sym_size(2);
  if (rule.is_pooling) {
    TORCH_CHECK(!is_given(inputs.f), "pooling takes no f: it is one of the gates");
    TORCH_CHECK(units % rule.gates == 0, "gates must have a multiple of ", rule.gates,
                " features, got ", units);
    units = units / rule.gates;
    if (is_given(inputs.mask)) {
      check_tensor("mask", *inputs.mask, {x.sym_size(0), x.sym_size(1), rule.cells(units)},
                   at::kBool, x);
    }
  } else {
    TORCH_CHECK(!layout.has_padding() && !layout.is_ragged() && !is_given(inputs.mask) &&
                    options.gate_scale == 1,
                "only pooling takes lengths, a mask or a gate_scale");
    TORCH_CHECK(rule.channels(units) == units, "x must hold whole pairs, got ", units, " features");
    check_tensor("f", inputs.f.value_or(at::Tensor()), x.sym_sizes(), x.scalar_type(), x);
  }
  if (is_given(inputs.cell)) {
    check_cell("cell", inputs.cell, layout.sequences(x), units, x);
    check_dtype("cell", *inputs.cell, at::toOpMathType(x.scalar_type()));
  }
  return units;
}

c10::SymInt checkpoint_size(const SequenceLayout& layout, const at::Tensor& x, const Rule& rule,
                            const c10::SymInt& units) {
  // The tensor is flat: a dimension that is 1 for some T would make torch.compile specialise.
  return (layout.steps(x) + (kernels::kCheckpointSteps - 1)) / kernels::kCheckpointSteps *
         layout.rows(x) * rule.channels(units);
}

ScanOutputs call_scan(const SequenceLayout& layout, const ScanInputs& inputs,
                      const ScanOptions& options, bool keep_checkpoints) {
  using Operator = ScanOperator<call_scan>;
  static const auto op = find_operator<Operator::Signature>("torchqrnn::_sequence_scan");
  return Operator::call(op, layout, inputs.x, inputs.f, inputs.cell, inputs.mask,
                        options.rule.number, options.lstm_sign, options.gate_scale,
                        keep_checkpoints);
}

ScanOutputs scan(const SequenceLayout& layout, const ScanInputs& inputs,
                 const ScanOptions& options) {
  return call_scan(layout, inputs, options, needs_grad({inputs.x, inputs.f, inputs.cell}));
}

ScanGrads scan_backward(const SequenceLayout& layout, const ScanOutputGrads& grads,
                        const ScanInputs& inputs, const at::Tensor& checkpoints,
                        const ScanOptions& options) {
  using Operator = ScanBackwardOperator<scan_backward>;
  static const auto op = find_operator<Operator::Signature>("torchqrnn::_sequence_scan_backward");
  return Operator::call(op, layout, grads.output, grads.last_cell, grads.last_output, checkpoints,
                        inputs.x, inputs.f, layout.is_ragged() ? inputs.cell : std::nullopt,
                        inputs.mask, options.rule.number, options.lstm_sign, options.gate_scale);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  library.impl("_sequence_scan", c10::DispatchKey::FuncTorchBatchedDecomposition,
               TORCH_FN(ScanOperator<decomposed_scan>::kernel));
  implement_composite(library, "_decomposed_sequence_scan",
                      TORCH_FN(ScanOperator<decomposed_scan>::kernel));
}

}  // namespace torchqrnn::ops
