#include "ops/scan/scan.h"

#include <ATen/OpMathType.h>

#include "ops/common/dispatch.h"
#include "ops/common/modes.h"
#include "ops/scan/backend.h"

namespace torchqrnn::ops {

Rule checked_rule(std::int64_t rule) {
  TORCH_CHECK(rule >= 0 && rule <= static_cast<std::int64_t>(Rule::IFO),
              "rule must be in [0, 4], got ", rule);
  return static_cast<Rule>(rule);
}

c10::SymInt check_scan(const ScanInputs& inputs, const ScanOptions& options) {
  const at::Tensor& x = inputs.x;
  check_sequence(is_pooling(options.rule) ? "gates" : "x", x);
  check_probability("gate_scale", options.gate_scale);
  c10::SymInt units = x.sym_size(2);
  if (is_pooling(options.rule)) {
    const std::int64_t gates = gate_count(options.rule);
    TORCH_CHECK(!is_given(inputs.f), "pooling takes no f: it is one of the gates");
    TORCH_CHECK(units % gates == 0, "gates must have a multiple of ", gates, " features, got ",
                units);
    units = units / gates;
    check_kernel_lengths(inputs.lengths, x, options.batch_first);
    if (is_given(inputs.mask)) {
      check_tensor("mask", *inputs.mask, {x.sym_size(0), x.sym_size(1), units}, at::kBool, x);
    }
  } else {
    TORCH_CHECK(!is_given(inputs.lengths) && !is_given(inputs.mask) && options.gate_scale == 1,
                "only pooling takes lengths, a mask or a gate_scale");
    TORCH_CHECK(has_kernel(options.rule, static_cast<int>(x.element_size()), false),
                "the additive rule takes float32 or float64");
    check_tensor("f", inputs.f.value_or(at::Tensor()), x.sym_sizes(), x.scalar_type(), x);
  }
  if (is_given(inputs.cell)) {
    check_cell("cell", inputs.cell, x.sym_size(batch_dim(options.batch_first)), units, x);
    check_dtype("cell", *inputs.cell, at::toOpMathType(x.scalar_type()));
  }
  return units;
}

c10::SymInt checkpoint_size(const ScanInputs& inputs, const ScanOptions& options) {
  // The tensor is flat: a dimension that is 1 for some T would make torch.compile specialise.
  const at::Tensor& x = inputs.x;
  const c10::SymInt steps = x.sym_size(time_dim(options.batch_first));
  const c10::SymInt units =
      x.sym_size(2) / (is_pooling(options.rule) ? gate_count(options.rule) : 1);
  return (steps + (kCheckpointSteps - 1)) / kCheckpointSteps *
         x.sym_size(batch_dim(options.batch_first)) * units;
}

ScanOutputs scan(const ScanInputs& inputs, const ScanOptions& options, bool keep_checkpoints) {
  static const auto op =
      find_operator<decltype(scan_operator<decomposed_scan>)>("torchqrnn::_scan");
  return op.call(inputs.x, inputs.f, inputs.cell, inputs.lengths, inputs.mask,
                 static_cast<std::int64_t>(options.rule), options.reverse, options.batch_first,
                 options.gate_scale, options.lstm_sign, keep_checkpoints);
}

ScanOutputs scan(const ScanInputs& inputs, const ScanOptions& options) {
  return scan(inputs, options, needs_grad({inputs.x, inputs.f, inputs.cell}));
}

ScanGrads scan_backward(const ScanOutputGrads& grads, const ScanInputs& inputs,
                        const at::Tensor& checkpoints, const ScanOptions& options) {
  static const auto op =
      find_operator<decltype(backend_scan_backward<nullptr>)>("torchqrnn::_scan_backward");
  return op.call(grads.output, grads.last_cell, grads.last_output, checkpoints, inputs.x, inputs.f,
                 inputs.lengths, inputs.mask, static_cast<std::int64_t>(options.rule),
                 options.reverse, options.batch_first, options.gate_scale, options.lstm_sign);
}

TORCH_LIBRARY(torchqrnn, library) {
  const std::string options =
      "int rule, bool reverse, bool batch_first, float gate_scale, bool lstm_sign";
  const std::string signature =
      "(Tensor x, Tensor? f, Tensor? cell, Tensor? lengths, Tensor? mask, " + options +
      ", bool keep_checkpoints) -> (Tensor, Tensor, Tensor, Tensor)";
  define(library, ("_scan" + signature).c_str());
  library.impl("_scan", c10::DispatchKey::FuncTorchBatchedDecomposition,
               TORCH_FN(scan_operator<decomposed_scan>));
  define_composite(library, ("_decomposed_scan" + signature).c_str(),
                   TORCH_FN(scan_operator<decomposed_scan>));
  define(library,
         ("_scan_backward(Tensor grad_output, Tensor? grad_last_cell, Tensor? grad_last_output, "
          "Tensor checkpoints, Tensor x, Tensor? f, Tensor? lengths, Tensor? mask, " +
          options + ") -> (Tensor, Tensor, Tensor)")
             .c_str());
}

}  // namespace torchqrnn::ops
